"""What the launcher tells the router, with every default already resolved."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, slots=True)
class RouterConfig:
    model_id: str  # as the operator typed it
    model_sha: str | None  # the hub commit; None for a folder
    adapter_roots: tuple[Path, ...]
    max_input_tokens: int
    max_total_tokens: int
    max_concurrent_requests: int
    max_stop_sequences: int
    max_top_n_tokens: int
    max_client_batch_size: int  # prompts in one /v1/completions body
    payload_limit: int  # bytes of one request body
    version: str
