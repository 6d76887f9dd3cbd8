"""Parses a checkpoint's `quantization_config`.

Only what the tensors can't tell is taken from it. They show which modules are quantised, and to what bits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from lorikeet_server.checkpoint.fields import Count, Limit, parse_fields
from lorikeet_server.checkpoint.files import brief, read_json
from lorikeet_server.errors import RefusalError

REMEDY = "use the original checkpoint, with --quantize int8 or int4 to save memory"

_BESIDE_THE_CONFIG = ("quantize_config.json", "quant_config.json")  # AutoGPTQ's and AutoAWQ's
_COMPRESSIONS = ("pack-quantized", "float-quantized", "int-quantized", "naive-quantized", "mixed-precision")


@dataclass(frozen=True)
class QuantizationConfig:
    method: str
    tiles: tuple[tuple[int, int], ...] = ()  # the shapes, as (outputs, inputs), that may share a scale
    four_bit: bool = False  # the codes are integers of 4 bits, which can be kept
    zero_offset: int = 0  # GPTQ's first format stores each zero point less 1
    symmetric: bool = False  # GPTQ's: each zero point is the middle code


def read_quantization_config(folder: Path, config: dict[str, Any]) -> QuantizationConfig | None:
    if config.get("quantization"):
        raise _unsupported("MLX's format")
    own = config.get("quantization_config") or config.get("compression_config") or {}
    if not isinstance(own, dict):
        raise _unsupported(brief(own))
    beside = next((read_json(folder / name) for name in _BESIDE_THE_CONFIG if (folder / name).exists()), {})
    raw = beside | own
    if not raw:
        return None
    # Early versions of each library named no method.
    telling = {"load_in_4bit": "bitsandbytes", "w_bit": "awq", "bits": "gptq"}
    method = raw.get("quant_method") or next((telling[name] for name in telling if name in raw), None)
    if not isinstance(method, str) or method.lower() not in _READERS:
        raise _unsupported(f"{brief(method)}, and not one of {', '.join(_READERS)}")
    return _READERS[method.lower()](method.lower(), raw)


def _gptq(method: str, raw: dict[str, Any]) -> QuantizationConfig:
    layout = _require(method, raw, ("checkpoint_format", "format"), "gptq", "gptq_v2")
    _require(method, raw, ("pack_dtype",), "int32")
    _forbid(method, raw, "is_marlin_format", "rotation", "adapter")
    bits = _require(method, raw, ("bits",), 4, 8)
    tiles = [
        tile for each in (raw, *_objects_in(raw, "dynamic")) for tile in _tiles(each, group="group_size")
    ]
    return QuantizationConfig(method, tuple(tiles), bits == 4, int(layout == "gptq"), bool(raw.get("sym")))


def _awq(method: str, raw: dict[str, Any]) -> QuantizationConfig:
    _require(method, raw, ("version", "checkpoint_format", "format"), "gemm")
    _require(method, raw, ("bits", "w_bit"), 4)
    _require(method, raw, ("zero_point",), True)
    if raw.get("backend") == "llm-awq":
        raise _unsupported("awq, in llm-awq's layout")
    return QuantizationConfig(
        method, _tiles(raw, group="group_size") + _tiles(raw, group="q_group_size"), four_bit=True
    )


def _fp8(method: str, raw: dict[str, Any]) -> QuantizationConfig:
    return QuantizationConfig(method, _tiles(raw, block="weight_block_size"))


def _bitsandbytes(method: str, raw: dict[str, Any]) -> QuantizationConfig:
    _forbid(method, raw, "load_in_8bit")
    return QuantizationConfig(method)


def _compressed_tensors(method: str, raw: dict[str, Any]) -> QuantizationConfig:
    _require(method, {"format": "dense"} | raw, ("format",), *_COMPRESSIONS)
    _forbid(method, raw, "transform_config")
    if isinstance(sparsity := raw.get("sparsity_config"), dict):
        _require(f"{method}, sparse", sparsity, ("format",), "dense")
    weights = [group.get("weights") for group in _objects_in(raw, "config_groups")]
    tiles: list[tuple[int, int]] = []
    bits = set()
    for each in (each for each in weights if isinstance(each, dict)):
        whole = _require(method, each, ("type",), "int", "float") == "int"
        bits.add(_require(method, each, ("num_bits",), *((8, 4) if whole else (8,))))
        tiles += _tiles(each, group="group_size", block="block_structure")
    return QuantizationConfig(method, tuple(tiles), bits == {4} and raw["format"] == "pack-quantized")


@dataclass(frozen=True)
class _Tiling:
    group: Annotated[int, Limit("from 1 up, or -1", lambda size: size > 0 or size == -1)] | None
    block: Annotated[tuple[Count, ...], Limit("(two of them)", lambda sides: len(sides) == 2)] | None


def _tiles(raw: dict[str, Any], **spellings: str) -> tuple[tuple[int, int], ...]:
    """The tile that shares a scale, if `raw` gives one. `spellings` name its `group` and `block` fields."""
    values = {name: raw.get(spelling) for name, spelling in spellings.items()}
    tiling = parse_fields(_Tiling, values, "the quantisation's config", spellings)
    if tiling.block:
        return ((tiling.block[0], tiling.block[1]),)
    return ((1, tiling.group),) if tiling.group and tiling.group > 0 else ()


def _objects_in(raw: dict[str, Any], name: str) -> list[dict[str, Any]]:
    values = raw[name].values() if isinstance(raw.get(name), dict) else ()
    return [value for value in values if isinstance(value, dict)]


def _require(method: str, raw: dict[str, Any], spellings: tuple[str, ...], *allowed: object) -> object:
    """A field's value, which must be one of `allowed`. The first of those is its default."""
    name = next((name for name in spellings if raw.get(name) is not None), None)
    if name is None:
        return allowed[0]
    value: object = raw[name].lower() if isinstance(raw[name], str) else raw[name]
    if value not in allowed:
        raise _unsupported(f"{method}, with {brief(raw[name])} for `{name}`")
    return value


def _forbid(method: str, raw: dict[str, Any], *names: str) -> None:
    for name in filter(raw.get, names):
        raise _unsupported(f"{method}, with `{name}`")


def _unsupported(how: str) -> RefusalError:
    return RefusalError(f"the checkpoint is quantised in a way that isn't supported ({how}); {REMEDY}")


_READERS: dict[str, Callable[[str, dict[str, Any]], QuantizationConfig]] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "bitsandbytes": _bitsandbytes,
    "mxfp4": lambda method, _: QuantizationConfig(method),
}
