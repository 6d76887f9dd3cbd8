"""The adapters that a caller is shown: in the listings, and as suggestions for a name that isn't found."""

import asyncio
import heapq
from collections.abc import Callable, Coroutine, Iterator, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from itertools import islice, pairwise

from lorikeet_router.adapters.ids import AdapterName, BlendName
from lorikeet_router.adapters.model_names import adapter_id_in
from lorikeet_router.adapters.roots import Available, RootIndex
from lorikeet_router.adapters.usage import Entry, UsageTable
from lorikeet_router.auth.keys import Caller
from lorikeet_router.config import NamedAdapter, RuntimeConfig

MAX_LISTED = 5000
_TIMEOUT_SECONDS = 2.0  # for which a listing waits for a root's scan, or for the hub
_SUGGESTION_TIMEOUT_SECONDS = 0.25
# Any request can ask for suggestions, so these bound the work for one.
_CANDIDATES, _NEIGHBOURS, _FINALISTS, _COMPARED_LENGTH = 300, 50, 8, 100


@dataclass(frozen=True)
class Listings:
    _config: RuntimeConfig
    _names: Mapping[str, NamedAdapter]
    _usage: UsageTable
    _roots: RootIndex
    _opens: Callable[..., Coroutine[None, None, bool]]  # `AdapterRegistry.opens`

    def names(self, caller: Caller) -> list[NamedAdapter]:
        """Return the public names that flags or loads have registered."""
        return [one for one in self._names.values() if not one.private and caller.may_use(one.name)]

    async def used(self, caller: Caller) -> list[Entry]:
        """Return the public usage entries, and the private ones that the caller's token can still read."""
        own = self._usage.entries(caller.hub_token) if caller.hub_token else []
        names = [[replace(member, token=caller.hub_token) for member in one.members] for one in own]
        checks = [asyncio.create_task(self._opens(*members)) for members in names]
        try:
            done = (await asyncio.wait(checks, timeout=_TIMEOUT_SECONDS))[0] if checks else set()
        finally:
            for check in checks:
                check.cancel()
        opened = [entry for entry, check in zip(own, checks, strict=True) if check in done and check.result()]
        entries = self._usage.entries(None) + opened
        return [entry for entry in entries if all(caller.may_use(member.id) for member in entry.members)]

    async def available(self, caller: Caller, prefix: str, limit: int) -> tuple[list[Available], bool]:
        """Return the first adapters that the roots hold for the caller, and whether there may be more."""
        await self._roots.refresh(_TIMEOUT_SECONDS, caller.tenant.adapters if caller.tenant else ())
        found = list(islice(self._in_roots(caller, prefix), limit + 1))
        return found[:limit], len(found) > limit or not self._roots.complete

    def blends(self, name: AdapterName, caller: Caller) -> list[BlendName]:
        """Return the blends that are listed under this id. There are several if their weights differ."""
        entries = self._usage.entries(None) + (self._usage.entries(name.token) if name.token else [])
        return [
            BlendName(
                tuple(AdapterName(part.id, name.source or part.source, name.token) for part in one.members),
                *(blend.weights, blend.strategy, blend.density, blend.sign_method),
            )
            for one in entries
            if one.id == name.id and (blend := one.ref.blend)
            if all(caller.may_use(part.id) for part in one.members)
        ]

    async def hint(self, name: AdapterName, caller: Caller) -> str:
        """Return the words to append to "not found", which may be none."""
        if "," in name.id and self.blends(name, caller):
            return "; to use that blend, send the `merged_adapters` that GET /adapters shows for it"
        await self._roots.refresh(_SUGGESTION_TIMEOUT_SECONDS)
        known = {
            *self._config.listed_names,
            *(named.name for named in self.names(caller)[-_CANDIDATES:]),
            *(one.id for one in islice(self._in_roots(caller, ""), _CANDIDATES)),
            *filter(caller.may_use, self._roots.around(name.id, _NEIGHBOURS)),
        }
        similar = _similar(name.id, known - {name.id})
        return f"; did you mean {' or '.join(map(repr, similar))}?" if similar else ""

    def _in_roots(self, caller: Caller, prefix: str) -> Iterator[Available]:
        if caller.tenant is None:
            found = self._roots.starting_with([prefix])
        else:
            # Only the tenant's own ranges are read, however many adapters the others have.
            opened = caller.tenant.adapters
            wholes = [one.rstrip("/") for one in opened if not one.endswith("*")]
            stems = [one[:-1] for one in opened if one.endswith("*")] + [f"{whole}/" for whole in wholes]
            shared = [one for one in stems if one.startswith(prefix) or prefix.startswith(one)]
            firsts = (next(self._roots.starting_with([whole]), None) for whole in sorted(set(wholes)))
            exact = {one for one in firsts if one and one.id in wholes and one.id.startswith(prefix)}
            below = self._roots.starting_with(max(stem, prefix, key=len) for stem in shared)
            found = heapq.merge(sorted(exact), (one for one in below if one not in exact))
        for one in found:
            # A folder is left out if its name means something else to a request.
            named = self._names.get(one.id)
            is_hidden = named is not None and (named.private or named.target.id != one.id)
            if caller.may_use(one.id) and not is_hidden and adapter_id_in(one.id, self._config) == one.id:
                yield one


def _similar(wanted: str, known: set[str]) -> list[str]:
    """Return up to three ids that are spelt like the wanted one, or whose last folder is."""
    wanted = wanted[-_COMPARED_LENGTH:].lower()
    spellings: dict[str, str] = {}
    for one in sorted(known, key=lambda one: (len(one), one)):
        spellings.setdefault(whole := one[-_COMPARED_LENGTH:].lower(), one)
        spellings.setdefault(whole.rpartition("/")[2], one)
    # difflib is slow, so it compares only those that differ in the fewest pairs of letters.
    pairs = set(pairwise(wanted))
    finalists = heapq.nsmallest(_FINALISTS, spellings, lambda one: len(pairs ^ set(pairwise(one))))
    return list(dict.fromkeys(spellings[one] for one in get_close_matches(wanted, finalists, 3, 0.7)))
