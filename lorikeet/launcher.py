"""Brings a server up: the port, the model's files, the shard, and then the router in this process."""

import logging
from importlib.metadata import version

from lorikeet.download_log import adopt_hub_log
from lorikeet.listener import allow_many_connections, listen
from lorikeet.model_source import find_model
from lorikeet.settings import Settings
from lorikeet.shard_process import start_shard
from lorikeet_proto import shard_pb2

logger = logging.getLogger(__name__)


def launch(settings: Settings) -> None:
    # A port that is taken should be told now, not after a download. But while the model loads, a probe
    # should be refused and not kept waiting.
    listen(settings.hostname, settings.port).close()
    allow_many_connections()
    adopt_hub_log()
    source = find_model(settings.model_id, settings.revision)
    origin = f"at commit {source.commit}" if source.commit else "from a folder"
    logger.info("Lorikeet %s is loading %s %s", version("lorikeet"), settings.model_id, origin)
    if settings.dtype == "float16":
        logger.info("Using bfloat16, since the CPU kernels have no float16")
    shard_settings = shard_pb2.Settings(
        model_folder=str(source.folder),
        dtype="bfloat16" if settings.dtype == "float16" else settings.dtype,
        device=settings.device,
        kernels=settings.kernels,
        cache_tokens=settings.max_batch_total_tokens,
        adapter_memory=settings.adapter_memory,
    )
    with start_shard(shard_settings) as shard:
        from lorikeet.serving import serve  # its imports take a second, which the shard can use too

        serve(settings, source, shard)
