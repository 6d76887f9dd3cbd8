"""From `LLM`'s keywords to a model's config."""

import logging
import os
from dataclasses import replace
from typing import Any

from huggingface_hub import constants

from lorikeet.config.environment import configure_hub
from lorikeet.config.parsing import settings_from_keywords
from lorikeet.logs import start_log
from lorikeet.offline import check_offline
from lorikeet_router.config import RuntimeConfig
from lorikeet_router.errors import LaunchError

logger = logging.getLogger(__name__)

# vLLM's keywords that tune its own machinery or choose a task. One model here does every task.
_WITHOUT_EFFECT = (
    "compilation_config",
    "convert",
    "cpu_offload_gb",
    "disable_custom_all_reduce",
    "enable_sleep_mode",
    "lora_extra_vocab_size",
    "max_seq_len_to_capture",
    "reasoning_parser",  # as in vLLM, the thoughts stay in the text
    "runner",
    "skip_tokenizer_init",
    "task",
    "use_tqdm_on_load",
)


def runtime_config(model: str, keywords: dict[str, Any]) -> RuntimeConfig:
    """Read the keywords. Those about the hub and the log apply to the whole process."""
    flags = {name: value for name, value in keywords.items() if value is not None}
    for name in _WITHOUT_EFFECT:
        if flags.pop(name, None):
            logger.info("%s is ignored: Lorikeet has no such setting", name)
    for name, same in (("tokenizer", model), ("tokenizer_revision", flags.get("revision"))):
        if str(flags.get(name)) == same:
            del flags[name]
    if "dtype" in flags:
        flags["dtype"] = str(flags["dtype"]).removeprefix("torch.")
    if isinstance(token := flags.pop("hf_token", None), str):
        os.environ["HF_TOKEN"] = token
    try:
        settings = settings_from_keywords(model=model, reasoning_parser="none", **flags)
        check_offline(settings)
    except LaunchError as error:
        raise ValueError(str(error)) from None
    if flags.keys() & {"log_level", "json_output"}:
        start_log(settings.server.monitoring)
    configure_hub(settings)
    if settings.huggingface_hub_cache:  # the hub's client has read its variables already
        constants.HF_HUB_CACHE = str(settings.huggingface_hub_cache)
    # A program that saves an adapter and then generates means the new files, however recent they are.
    sources = replace(settings.runtime.sources, any_folder=True, quiet_seconds=0)
    return replace(settings.runtime, sources=sources, relay_shard_log=True)
