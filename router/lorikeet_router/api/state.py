"""The state that a server's HTTP routes and its gRPC service share."""

from collections.abc import Mapping
from dataclasses import replace

from lorikeet_router.auth.keys import Caller, Keys
from lorikeet_router.config import AuthConfig, ServerConfig
from lorikeet_router.monitoring.monitor import Monitor
from lorikeet_router.pipeline.admission import Admission
from lorikeet_router.pipeline.context import RequestContext
from lorikeet_router.runtime import ModelRuntime


class AppState:
    """The keys, admission control and monitor of a server, and the model that it serves."""

    def __init__(self, config: ServerConfig, runtime: ModelRuntime) -> None:
        self.config = config
        self.runtime = runtime
        self.keys = Keys(config.auth, runtime.config.default_adapter)
        self.admission = Admission(config)
        self.monitor = Monitor(config, runtime)

    def update_keys(self, auth: AuthConfig) -> None:
        self.config = replace(self.config, auth=auth)
        self.keys.update(auth)
        self.admission.set_callers(auth)

    def new_context(self, route: str, caller: Caller | None, headers: Mapping[str, str]) -> RequestContext:
        """`caller` is None if the route needs no key, or the key was refused."""
        context = RequestContext(route, caller or Caller(), self.admission)
        context.adopt_headers(headers)
        return context
