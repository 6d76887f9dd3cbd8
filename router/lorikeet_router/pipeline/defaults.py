"""Sampling defaults from generation_config.json, for the fields that a request leaves out."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from pydantic import BaseModel, Field

from lorikeet_router.adapters.adapter import ResolvedAdapter
from lorikeet_router.config import GenerationConfig
from lorikeet_router.errors import AdapterError, LaunchError
from lorikeet_router.pipeline.request import Request
from lorikeet_router.storage.disk import Disk, DiskError
from lorikeet_router.text.config import TokenizerError, read_json, validate
from lorikeet_router.utils.single_flight import SingleFlight

_FILE = "generation_config.json"
_REMEMBERED = 16384  # adapter versions


class _Defaults(BaseModel):
    """The fields that vLLM takes from the file. The bounds are those of a request."""

    temperature: float | None = Field(None, ge=0, le=1e15)
    top_p: float | None = Field(None, ge=1e-15, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**32)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=1e-15, le=1e15)
    max_new_tokens: int | None = Field(None, ge=1)


DEFAULTED_FIELDS = frozenset(_Defaults.model_fields)


class SamplingDefaults:
    """Fills in sampling defaults. --override-generation-config wins, then the adapter, then the model."""

    def __init__(self, config: GenerationConfig, model_folder: Path) -> None:
        source, overrides = config.generation_config, dict(config.override_generation_config)
        self._reads_adapters = source == "auto"
        for name in sorted(overrides.keys() - _Defaults.model_fields.keys()):
            raise LaunchError(
                f"--override-generation-config has {name!r}; it takes {', '.join(_Defaults.model_fields)}"
            )
        try:
            self._model = (
                {} if source == "vllm" else _read(source if isinstance(source, Path) else model_folder)
            )
            self._overrides = _parsed(Path("--override-generation-config"), overrides)
        except TokenizerError as error:
            raise LaunchError(str(error)) from error
        self._disk = Disk(lambda: DiskError("the server's disk cache is stalled; try again"))
        self._of_adapters = SingleFlight(self._read_adapters, _REMEMBERED)

    @property
    def of_model(self) -> dict[str, float]:
        return self._model | self._overrides

    async def fill_in(self, request: Request, adapter: ResolvedAdapter | None) -> Request:
        if not request.unset:
            return request
        own = {}
        if adapter is not None and self._reads_adapters:
            try:
                own = await self._of_adapters.get(adapter.ref.folder)  # for a blend, its first member's
            except TokenizerError as error:
                raise adapter.explain(AdapterError(str(error).rstrip("."))) from error
        found = self._model | own | self._overrides
        if not (defaults := {name: value for name, value in found.items() if name in request.unset}):
            return request
        if (count := defaults.pop("max_new_tokens", None)) and request.max_new_tokens is None:
            request = replace(request, max_new_tokens=int(count), may_fill_context=True)
        if defaults.get("top_k") == -1:
            defaults["top_k"] = 0
        return replace(request, sampling=replace(request.sampling, **defaults))  # type: ignore[arg-type]

    async def _read_adapters(self, folder: Path) -> dict[str, float]:
        return await self._disk.run(partial(_read, folder))


def _read(folder: Path) -> dict[str, float]:
    return _parsed(folder / _FILE, read_json(folder / _FILE))


def _parsed(origin: Path, fields: object) -> dict[str, float]:
    return validate(origin, _Defaults, fields).model_dump(exclude_none=True)
