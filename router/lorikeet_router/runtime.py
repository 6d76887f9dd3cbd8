"""The parts that REST and gRPC share, put together."""

from functools import partial

from lorikeet_router.adapters.names import Names
from lorikeet_router.adapters.registry import AdapterRegistry
from lorikeet_router.adapters.store import AdapterStore, is_resident
from lorikeet_router.auth.keys import Keys
from lorikeet_router.config import RouterConfig
from lorikeet_router.engine.interface import TokenEngine
from lorikeet_router.monitoring.metrics import Metrics
from lorikeet_router.monitoring.monitor import Monitor
from lorikeet_router.pipeline.admission import Admission
from lorikeet_router.pipeline.pipeline import Pipeline
from lorikeet_router.text.tokenizer import Tokenizer


class ModelRuntime:
    def __init__(self, config: RouterConfig, engine: TokenEngine, tokenizer: Tokenizer) -> None:
        names = Names(config.sources, config.named_adapters, partial(is_resident, engine))
        store = AdapterStore(names, engine, tokenizer)
        self.config = config
        self.engine = engine
        self.tokenizer = tokenizer
        self.keys = Keys(config)
        self.admission = Admission(config)
        self.catalog = AdapterRegistry(config, names, store, engine)
        self.pipeline = Pipeline(config, engine, tokenizer, store, self.catalog, self.admission)
        self.monitor = Monitor(config, Metrics(config, engine, self.catalog))
