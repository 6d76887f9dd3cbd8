"""`lorikeet inspect`: whether a model or an adapter can be served, and in what memory. Nothing is loaded."""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from lorikeet_proto.shard_pb2 import Inspection
from lorikeet_router.adapters.resolver import Resolver
from lorikeet_router.adapters.tokenizers import Tokenizers
from lorikeet_router.config import RuntimeConfig
from lorikeet_router.engine.interface import AdapterTraits
from lorikeet_router.errors import AdapterError, LaunchError
from lorikeet_router.scheduling.cache.state_slots import most_running
from lorikeet_router.startup.adapter_base import is_quantised, named_base
from lorikeet_router.startup.inspection import inspect_model, longest_request
from lorikeet_router.startup.model import LocalModel, fetch_model, load_tokenizer
from lorikeet_router.startup.shard_settings import shard_folder
from lorikeet_router.storage.model_files import has_all_weights, has_any_weights
from lorikeet_router.text.tokenizer import Tokenizer
from lorikeet_router.utils.sizes import format_size


@dataclass(frozen=True)
class InspectedAdapter:
    id: str
    folder: Path
    base_folder: Path  # has the base model's config and weights
    traits: AdapterTraits
    tokenizer: Tokenizer
    warnings: tuple[str, ...]


def inspect(config: RuntimeConfig) -> None:
    with inspected(fetch_model(config, precheck=None)):
        pass


@contextmanager
def inspected(model: LocalModel) -> Iterator[InspectedAdapter | None]:
    """Print the reports on the model and on its default adapter, whose files stay on disk for the block."""
    with shard_folder(model.config.model, model.folder) as folder, ExitStack() as leases:
        base, adapter = _inspect_base(model, folder), None
        if (name := model.config.default_adapter) is not None:
            try:
                adapter = asyncio.run(_inspect_adapter(model, folder, name, leases))
            except (AdapterError, LaunchError) as error:
                raise LaunchError(f"adapter {name!r}: {error}") from error
            print(f"\n{_describe_adapter(model.config, base, adapter)}\nIt fits this model.", flush=True)
        yield adapter


def _inspect_base(model: LocalModel, folder: Path) -> Inspection:
    config, is_remote = model.config, model.config.model_sha is not None
    # Weights that the cache lacks would be downloaded, but those that a local folder lacks are a fault.
    with_weights = has_all_weights(folder) if is_remote else has_any_weights(folder)
    found = inspect_model(config, folder, with_weights=with_weights)
    print(_describe_model(config, found), flush=True)
    if with_weights or is_remote:
        load_tokenizer(config, model.folder)
    verdict = f"can be served here, with up to {longest_request(config.limits, found)} tokens a request"
    if with_weights:
        print(f"It {verdict}.")
    elif is_remote:
        print(f"By its config and tokenizer, it {verdict}. Its weights aren't downloaded.")
    else:
        print(f"By its config alone, it {verdict}. The folder has no weights.")
    return found


async def _inspect_adapter(model: LocalModel, folder: Path, name: str, leases: ExitStack) -> InspectedAdapter:
    """Make the checks that a request for the adapter would make."""
    config, tokenizers = model.config, Tokenizers(load_tokenizer(model.config, model.folder))
    named = next(one for one in config.named_adapters if one.name == name)
    files = await Resolver(config.sources).resolve_named(named, leases=leases)
    found = inspect_model(config, folder, adapter=files.folder).adapter
    lists = {field: tuple(getattr(found, field)) for field in ("invocation", "changes", "labels")}
    traits = AdapterTraits(found.size_bytes, found.rank, found.vocab_size, **lists)
    tokenizer = await tokenizers.get(await tokenizers.files_in(files.folder, traits.vocab_size))
    return InspectedAdapter(name, files.folder, folder, traits, tokenizer, tuple(found.warnings))


def _describe_model(config: RuntimeConfig, found: Inspection) -> str:
    model, memory = found.model, found.memory
    tokens = config.limits.max_batch_total_tokens or config.limits.max_total_tokens or model.context_length
    windowed = min(tokens, memory.window_block_count * model.block_size)
    cache = tokens * memory.token_bytes - (tokens - windowed) * memory.window_token_bytes
    state, per_token = memory.slot_count * memory.slot_bytes, format_size(memory.token_bytes)
    each = f" on each of {config.hardware.num_shard} shards" if config.hardware.num_shard > 1 else ""
    weights = (model.quantize or model.dtype) + " with a 4-bit copy for drafts" * model.self_drafts
    in_int8 = " in int8" * (model.kv_cache_dtype == "int8")
    rows = {
        "Model": f"{model.model_type}, {found.parameters:,} parameters, up to {model.context_length} tokens",
        "Weights": f"{format_size(memory.weight_bytes)} in {weights}{each}",
        "KV cache": f"{format_size(cache)}{in_int8} for {tokens} tokens{each} ({per_token} a token)",
    }
    if 0 < windowed < tokens:
        rows["Windows"] = (
            f"layers with a window of {model.window} share {windowed} of those tokens "
            f"({format_size(memory.window_token_bytes)} of a token's bytes)"
        )
    if state:
        running = min(config.limits.max_batch_size, most_running(memory.slot_count))
        rows["State"] = (
            f"{format_size(state)} in {memory.slot_count} slots of {format_size(memory.slot_bytes)}{each}, "
            f"for {running} requests at once and their snapshots"
        )
    rows["Together"] = f"{format_size(memory.weight_bytes + cache + state)}{each}"
    rows["Free"] = f"{format_size(memory.free_bytes)}{each} ({model.device})"
    return _table(rows)


def _describe_adapter(config: RuntimeConfig, model: Inspection, adapter: InspectedAdapter) -> str:
    traits, pool = adapter.traits, model.memory.adapter_memory
    if traits.size_bytes > pool:
        raise LaunchError(
            f"adapter {adapter.id!r} takes {format_size(traits.size_bytes)}, and the pool for adapters has "
            f"{format_size(pool)}; give a larger --adapter-memory"
        )
    each = " on each shard" if config.hardware.num_shard > 1 else ""
    in_int8 = " in int8" * (model.model.adapter_dtype == "int8")
    rows = {
        "Adapter": f"{adapter.id}, rank {traits.rank}",
        "Changes": "; ".join(traits.changes),
        "Text": _text_changes(adapter.tokenizer),
        "Cost": f"{format_size(traits.size_bytes)}{in_int8}{each}; "
        f"the pool of {format_size(pool)} holds {pool // max(1, traits.size_bytes)} of this size",
    }
    if base := named_base(adapter.folder)[0]:
        caveat = ", a quantised copy (QLoRA), so answers can differ a little from training"
        rows["Trained"] = f"on {base}{caveat if is_quantised(base) else ''}"
    if adapter.warnings:
        rows["Warning"] = "; ".join(f"it {each}" for each in adapter.warnings)
    return _table(rows)


def _text_changes(tokenizer: Tokenizer) -> str:
    changes = tokenizer.changes
    own = {
        f"added tokens ({len(changes.tokens)})": changes.tokens,
        "rules for cutting text": changes.steps,
        "start token": changes.start_ids is not None,
        "chat template": changes.template,
        "end tokens": changes.eos_token_ids,
    }
    if not any(own.values()):
        return "the base's tokenizer and chat template"
    return "its own " + ", ".join(name for name, changed in own.items() if changed)


def _table(rows: dict[str, str]) -> str:
    return "\n".join(f"{name + ':':10}{text}" for name, text in rows.items())
