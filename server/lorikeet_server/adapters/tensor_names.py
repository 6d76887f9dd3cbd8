"""Parses the name of an adapter's tensor into a module's path and the tensor's role in that module."""

import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

from lorikeet_server.checkpoint.reader import BUFFERS

# "weight" and "bias" replace the base's, and "rows" replace some rows of a table. "b_bias" is `lora_bias`.
Role = Literal["a", "b", "b_bias", "magnitude", "weight", "bias", "rows"]
Shapes = Mapping[str, tuple[int, ...]]  # by tensor's name

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_PREFIX = re.compile(r"^(module\.)?(base_model\.model\.)?")
_NAME = r"(?:\.(?!weight$|bias$)[^.]+)?"  # a raw state dict has the adapter's name here
_SAVED_COPY = re.compile(rf"\.modules_to_save{_NAME}(?=\.)")
# The untrained originals in a raw state dict, and what VeLoRA and MonteCLoRA read only in training.
_UNUSED = re.compile(
    r"\.(original_module|trainable_tokens_original|lora_velora_embed|lora_monteclora_sampler)\b"
)
_ENDINGS: list[tuple[Role, str]] = [
    ("a", rf"lora_A{_NAME}\.weight|lora_embedding_A{_NAME}|lora_a"),
    ("b", rf"lora_B{_NAME}\.weight|lora_embedding_B{_NAME}|lora_b"),
    ("b_bias", rf"lora_B{_NAME}\.bias"),
    ("magnitude", rf"lora_magnitude_vector{_NAME}(?:\.weight)?|m"),
    ("rows", rf"token_adapter\.trainable_tokens_delta{_NAME}"),
    ("weight", r"(?:token_adapter\.)?(?:base_layer\.)?weight"),
    ("bias", r"(?:token_adapter\.)?(?:base_layer\.)?bias"),
]
_PATTERNS = [(role, re.compile(rf"(.+?)\.(?:{ending})")) for role, ending in _ENDINGS]
_LONGEST_NAME = 500  # the patterns take quadratic time


class TensorName(NamedTuple):
    module: str  # its path in the base, as in model.layers.3.mlp.down_proj
    role: Role
    transposed: bool  # MLX stores A and B transposed


def is_unused(name: str) -> bool:
    return name.endswith(BUFFERS) or _UNUSED.search(name) is not None


def is_saved_copy(name: str) -> bool:
    return ".modules_to_save." in name


def parse_name(name: str) -> TensorName | None:
    if len(name) > _LONGEST_NAME:
        return None
    plain = _SAVED_COPY.sub("", _PREFIX.sub("", _WRAPPERS.sub("", name)))
    for role, pattern in _PATTERNS:
        if found := pattern.fullmatch(plain):
            module = "lm_head" if found[1] == "model.unembed_tokens" else found[1]  # Tinker's name
            return TensorName(module, role, plain.endswith((".lora_a", ".lora_b")))
    return None
