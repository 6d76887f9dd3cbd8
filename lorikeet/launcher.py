"""Brings a server up: the port, the model's files, the shard, and then the router in this process."""

import logging
from importlib.metadata import version

from lorikeet.download_log import adopt_hub_log
from lorikeet.listener import allow_many_connections, listen
from lorikeet.model_source import find_model
from lorikeet.settings import Settings
from lorikeet.shard_process import start_shards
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
    shard_settings = shard_pb2.Settings(
        model_folder=str(source.folder),
        dtype=settings.dtype,
        device=settings.device,
        kernels=settings.kernels,
        cache_tokens=settings.max_batch_total_tokens,
        adapter_memory=settings.adapter_memory,
        adapter_host_memory=settings.adapter_host_memory,
        shards=settings.num_shard,
        batch_size=settings.max_batch_size,
        prefill_tokens=settings.max_batch_prefill_tokens,
        cuda_memory_fraction=settings.cuda_memory_fraction,
        graph_sizes=settings.cuda_graphs,
    )
    with start_shards(shard_settings) as shards:
        from lorikeet.serving import serve  # its imports take a second, which the shard can use too

        serve(settings, source, shards)
