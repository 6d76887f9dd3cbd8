"""A row of the route table, which both registers a route and documents it."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from lorikeet_router.api.http.exchange import Handler

GENERATION_FAILURES = {
    424: "`generation`: the adapter is missing or refused, a step failed, or the server is stopping",
    429: "`overloaded`: too many requests at once",
}


@dataclass(frozen=True, slots=True)
class Route:
    """A POST if it has a `body`, and otherwise a GET, unless `verb` says otherwise."""

    path: str
    handler: Handler
    summary: str = ""  # without one, the route is left out of the OpenAPI document
    _: KW_ONLY
    verb: Literal["POST", "PUT", "DELETE"] | None = None  # the handler then reads any body itself
    needs_key: bool = True
    has_model: bool = True  # False if it changes the server as a whole, and `exchange.runtime` isn't needed
    runs_prompts: bool = True  # if so, a full server refuses the POST before it reads the body
    needs_body: bool = True  # if not, a POST without one counts as having `{}`

    # The rest is for the OpenAPI document. `body`, `reply` and `event` are types that pydantic can describe.
    body: object = None
    body_media_type: str = "application/json"
    reply: object = None
    event: object = None  # of a stream
    examples: Mapping[str, object] = field(default_factory=dict)  # bodies, by their captions
    reply_example: object = None
    media_type: str | None = None  # of a reply that is neither JSON nor empty
    failures: Mapping[int, str] = field(default_factory=dict)  # beside those that every POST has

    @property
    def method(self) -> str:
        return self.verb or ("GET" if self.body is None else "POST")
