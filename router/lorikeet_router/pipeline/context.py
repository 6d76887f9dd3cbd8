"""A request's context: the caller's authority, and what the log, the metrics and the traces report."""

import re
import secrets
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

from lorikeet_router.adapters.adapter import ResolvedAdapter
from lorikeet_router.auth.keys import Caller
from lorikeet_router.errors import (
    AdapterError,
    AdapterNotFoundError,
    ForbiddenError,
    GenerationError,
    IncompleteError,
    InvalidRequestError,
    ModelUnavailableError,
    OverloadedError,
    TemplateError,
    UnauthorizedError,
)
from lorikeet_router.pipeline.admission import Admission
from lorikeet_router.pipeline.generation import Generation
from lorikeet_router.pipeline.request import Timings

ID_HEADER = "x-request-id"
_USABLE_ID = re.compile(r"[\w.:=/+-]{1,128}", re.ASCII)

_LONGEST_SUMMARY = 300  # characters
_HUNG_UP = 499  # nginx's status for a client that went away
_CAUSES = {  # LoRAX's names where it has one. The first that fits counts.
    TemplateError: "template",
    InvalidRequestError: "validation",
    OverloadedError: "overloaded",
    ModelUnavailableError: "overloaded",
    UnauthorizedError: "unauthorized",
    ForbiddenError: "forbidden",
    AdapterNotFoundError: "download_adapter",
    AdapterError: "load_adapter",
    IncompleteError: "incomplete",
    GenerationError: "generation",
}
CAUSES = (*dict.fromkeys(_CAUSES.values()), "dropped", "internal")


@dataclass(slots=True)
class RequestContext:
    route: str  # as in "POST /generate"
    caller: Caller
    admission: Admission | None = None  # the server's; None for a caller in this process, which has no limit
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    traceparent: str = ""
    arrived_at: float = field(default_factory=time.perf_counter)
    admitted_at: float = 0.0  # the `timings` count from here
    status: int = _HUNG_UP  # for a stream or a gRPC call, the status that a plain HTTP reply would have
    cause: str | None = "dropped"
    reason: str = ""  # the error's message, which may quote the request
    model: str = ""  # the base model's name, once it has been chosen
    adapter_id: str | None = None  # as it was asked for, also if it is refused
    adapter: ResolvedAdapter | None = None
    generations: list[Generation] = field(default_factory=list)
    pooled_tokens: int = 0

    def adopt_headers(self, headers: Mapping[str, str]) -> None:
        """Adopt the request id and the trace context that the caller sent."""
        if _USABLE_ID.fullmatch(given := headers.get(ID_HEADER, "")):
            self.id = given
        self.traceparent = headers.get("traceparent", "")

    def admit(self, prompts: int) -> AbstractContextManager[None]:
        """Count prompts against the server's and the tenant's limits until the `with` block ends."""
        self.admitted_at = time.perf_counter()
        return nullcontext() if self.admission is None else self.admission.prompts(self.caller, prompts)

    def succeeded(self) -> None:
        self.status, self.cause = 200, None

    def failed(self, status: int, error: Exception) -> None:
        # Some routes wrap an error to give it their own status.
        causes = (
            name
            for one in (error, error.__cause__)
            for kind, name in _CAUSES.items()
            if isinstance(one, kind)
        )
        self.status, self.reason = status, str(error)
        self.cause = next(causes, "validation" if status < 500 else "internal")

    @property
    def summary(self) -> str:
        """The reason without a quotation of the conversation, which a template's error can hold."""
        return (self.reason.partition(": ")[0] if self.cause == "template" else self.reason)[
            :_LONGEST_SUMMARY
        ]

    @property
    def is_our_fault(self) -> bool:
        return self.cause in ("generation", "incomplete", "internal")

    @property
    def started(self) -> list[Generation]:
        """The sequences whose prompts have been computed."""
        return [one for one in self.generations if one.generated_tokens]

    @property
    def prompt_tokens(self) -> int:
        return self.pooled_tokens + sum(len(one.prompt) for one in self.started)

    @property
    def cached_tokens(self) -> int:
        return sum(one.cached_tokens for one in self.started)

    @property
    def generated_tokens(self) -> int:
        return sum(one.generated_tokens for one in self.generations)

    @property
    def timings(self) -> Timings | None:
        """The timings of the sequence that finished last."""
        return max((one.timings for one in self.started), key=lambda one: one.total, default=None)
