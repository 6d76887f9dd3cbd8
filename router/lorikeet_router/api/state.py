"""The state that a server's HTTP routes and its gRPC service share."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from lorikeet_router.auth.keys import Caller, Keys
from lorikeet_router.config import AuthConfig, ServerConfig
from lorikeet_router.errors import ModelUnavailableError
from lorikeet_router.manager import ModelManager
from lorikeet_router.models import Models, as_caller_of
from lorikeet_router.monitoring.monitor import Monitor
from lorikeet_router.pipeline.admission import Admission
from lorikeet_router.pipeline.context import RequestContext
from lorikeet_router.runtime import ModelRuntime


class AppState:
    """The keys, admission control and monitor of a server, and the models that it serves."""

    def __init__(self, config: ServerConfig, models: Models, manager: ModelManager | None = None) -> None:
        self.config = config
        self.models = models
        self.manager = manager  # what runs the models, if this process does
        self.keys = Keys(config.auth)
        self.admission = Admission(config)
        self.monitor = Monitor(config, models)

    def update_keys(self, auth: AuthConfig) -> None:
        self.config = replace(self.config, auth=auth)
        self.keys.update(auth)
        self.admission.set_callers(auth)

    def new_context(self, route: str, caller: Caller | None, headers: Mapping[str, str]) -> RequestContext:
        """`caller` is None if the route needs no key, or the key was refused."""
        context = RequestContext(route, caller or Caller(), self.admission)
        context.adopt_headers(headers)
        return context

    @contextmanager
    def serving(self, runtime: ModelRuntime | None, context: RequestContext) -> Iterator[None]:
        """Make a request one of that model's, for the length of the block."""
        if runtime is None:
            yield
            return
        context.model, context.caller = runtime.name, as_caller_of(runtime, context.caller)
        runtime.open_requests += 1
        try:
            yield
        finally:
            runtime.open_requests -= 1

    def require(self, runtime: ModelRuntime | None, name: str = "") -> ModelRuntime:
        """Refuse a request whose model is missing or has failed. `name` is what the request called it."""
        if runtime is None:
            raise self.models.missing(name)
        if runtime.failure:
            raise ModelUnavailableError(
                f"the model {runtime.name!r} has failed, and the server's log says why; have it started again"
            )
        return runtime

    def model_called(self, name: str) -> ModelRuntime | None:
        """The model that a query names, or the first if it names none. With one model, the name is idle."""
        return self.models.named(name) if name and self.models.are_several else self.models.first
