"""Whether an adapter fits a model, what it changes and what it costs, without loading either."""

import asyncio
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from lorikeet.commands.adapter_base import is_quantised, named_base
from lorikeet.commands.inspect import inspect_model, table
from lorikeet.config.settings import Settings
from lorikeet.config.source_config import source_config
from lorikeet_proto.shard_pb2 import Inspection
from lorikeet_router.adapters.ids import AdapterName
from lorikeet_router.adapters.names import Names
from lorikeet_router.adapters.tokenizers import Tokenizers
from lorikeet_router.config import NamedAdapter
from lorikeet_router.engine.interface import AdapterTraits
from lorikeet_router.errors import AdapterError, LaunchError
from lorikeet_router.text.tokenizer import Tokenizer
from lorikeet_router.utils.sizes import format_size


@dataclass(frozen=True)
class InspectedAdapter:
    id: str
    folder: Path
    traits: AdapterTraits
    tokenizer: Tokenizer
    warnings: tuple[str, ...]


def inspect_adapter(
    settings: Settings, model: Path, base: Tokenizer, named: NamedAdapter, held: ExitStack
) -> InspectedAdapter:
    """Makes a request's checks. Its files stay on disk until `held` is closed."""

    async def check() -> InspectedAdapter:
        files = await Names(source_config(settings), [named]).find(AdapterName(named.name), held)
        found = inspect_model(settings, model, adapter=files.folder).adapter
        lists = {name: tuple(getattr(found, name)) for name in ("invocation", "changes", "labels")}
        traits = AdapterTraits(found.size_bytes, found.rank, found.vocab_size, **lists)
        tokenizers = Tokenizers(base)
        tokenizer = await tokenizers.get(await tokenizers.files_in(files.folder, traits.vocab_size))
        return InspectedAdapter(named.name, files.folder, traits, tokenizer, tuple(found.warnings))

    try:
        return asyncio.run(check())
    except (AdapterError, LaunchError) as error:
        raise LaunchError(f"adapter {named.name!r}: {error}") from error


def describe_adapter(settings: Settings, model: Inspection, adapter: InspectedAdapter) -> str:
    traits, pool = adapter.traits, model.memory.adapter_memory
    if traits.size_bytes > pool:
        raise LaunchError(
            f"adapter {adapter.id!r} takes {format_size(traits.size_bytes)}, and the pool for adapters has "
            f"{format_size(pool)}; give a larger --adapter-memory"
        )
    each = " on each shard" if settings.num_shard > 1 else ""
    rows = {
        "Adapter": f"{adapter.id}, rank {traits.rank}",
        "Changes": "; ".join(traits.changes),
        "Text": _text_changes(adapter.tokenizer),
        "Cost": f"{format_size(traits.size_bytes)}{each}; "
        f"the pool of {format_size(pool)} holds {pool // max(1, traits.size_bytes)} of this size",
    }
    if base := named_base(adapter.folder)[0]:
        caveat = ", a quantised copy (QLoRA), so answers can differ a little from training"
        rows["Trained"] = f"on {base}{caveat if is_quantised(base) else ''}"
    if adapter.warnings:
        rows["Warning"] = "; ".join(f"it {each}" for each in adapter.warnings)
    return table(rows)


def _text_changes(tokenizer: Tokenizer) -> str:
    changes = tokenizer.changes
    own = {
        f"added tokens ({len(changes.tokens)})": changes.tokens,
        "rules for cutting text": changes.steps,
        "start token": changes.start_ids is not None,
        "chat template": changes.template,
        "end tokens": changes.end_ids,
    }
    if not any(own.values()):
        return "the base's tokenizer and chat template"
    return "its own " + ", ".join(name for name, changed in own.items() if changed)
