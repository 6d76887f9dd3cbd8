"""The kinds of value that flags take."""

import json
import logging
import math
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from lorikeet_router.auth.tenants import KEY as KEY_PATTERN
from lorikeet_router.auth.tenants import read_tenants
from lorikeet_router.config.flag import Kind
from lorikeet_router.storage.s3_address import SCHEME, S3Address
from lorikeet_router.utils.sizes import parse_size

_MOST_SHARDS = 64  # each is a process, which starts before the model's number of heads is known
_LARGEST_GRAPH = 4096
_TOKEN_UNITS = {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}  # as in vLLM
_LOG_LEVELS = {
    "trace": logging.DEBUG,
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "critical": logging.CRITICAL,
    "off": logging.CRITICAL,
}
# LoRAX's and TGI's methods that quantise an ordinary checkpoint while loading, and ours with as many bits.
QUANTIZE_SUBSTITUTES = {
    **dict.fromkeys(("bitsandbytes", "eetq", "fp8"), "int8"),
    **dict.fromkeys(("bitsandbytes-nf4", "bitsandbytes-fp4", "hqq-4bit"), "int4"),
}
_FLOAT_TYPES = ("float32", "bfloat16", "float16")
FP8_SUBSTITUTES = dict.fromkeys(("fp8", "fp8_e4m3", "fp8_e4m3fn", "fp8_e5m2", "fp8_inc"), "int8")
# The shard checks that the checkpoint has the format.
_QUANTIZED_FORMATS = ("gptq", "awq", "compressed-tensors", "mxfp4")
_REFUSED_QUANTIZE = {
    "exl2": "EXL2 checkpoints can't be read; use a GPTQ or AWQ one, or the original with int4",
    "marlin": "checkpoints in Marlin's layout can't be read; use a GPTQ or AWQ one, which needs no flag",
    "fp8-kv": "the KV cache has its own flag; use --quantize int8 with --kv-cache-dtype int8",
    **dict.fromkeys(("hqq-3bit", "hqq-2bit"), "no weights have fewer than 4 bits; use int4"),
}


def _typed(placeholder: str, type_name: str, complaint: str, **constraints: object) -> Kind:
    """A kind that pydantic's core parses, by the type and constraints of one of its schemas."""

    def parse(text: str) -> Any:
        # --help shouldn't wait for this import, nor the shards for all of pydantic.
        from pydantic_core import SchemaValidator, ValidationError

        try:
            return SchemaValidator({"type": type_name, **constraints}).validate_python(text)
        except ValidationError:
            raise ValueError(f"{text!r} is {complaint}") from None

    return Kind(placeholder, parse)


def one_of(*choices: str) -> Kind:
    return _typed("|".join(choices), "literal", f"not one of {', '.join(choices)}", expected=list(choices))


def _whole(least: int, most: int, noun: str = "whole number") -> Kind:
    return _typed("N", "int", f"not a {noun} from {least} to {most}", ge=least, le=most)


def _quantize(text: str) -> str | None:
    if text in _REFUSED_QUANTIZE:
        raise ValueError(f"{text} is refused: {_REFUSED_QUANTIZE[text]}")
    if text not in ("", "int8", "int4", *_QUANTIZED_FORMATS, *QUANTIZE_SUBSTITUTES):
        raise ValueError(f"{text!r} is not one of int8, int4; a checkpoint that is quantised needs no flag")
    return text or None


def _pool_dtype(text: str) -> str:
    if text not in ("auto", "int8", *FP8_SUBSTITUTES, *_FLOAT_TYPES):  # the model's own type means auto
        raise ValueError(f"{text!r} is not one of auto, int8; auto means the model's --dtype")
    return text


def _tokens(text: str) -> int:
    if text in ("auto", "-1"):
        return 0
    found = re.fullmatch(r"(\d{1,9})([kKmM])", text)
    count: int = COUNT.parse(str(int(found[1]) * _TOKEN_UNITS[found[2]]) if found else text)
    return count


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.replace(",", " ").split())


def _graph_sizes(text: str) -> tuple[int, ...]:
    sizes = _words(text)
    if not sizes or not all(size.isdecimal() and int(size) <= _LARGEST_GRAPH for size in sizes):
        raise ValueError(f"{text!r} is neither 0 nor sizes up to {_LARGEST_GRAPH}, as in 1,8,32")
    return tuple(int(size) for size in sizes if int(size))


def _size(text: str) -> int:
    if (size := parse_size(text)) >= 2**63:
        raise ValueError(f"{text!r} is more than any machine has")
    return size


def _path(text: str, holds: Callable[[str], bool], noun: str) -> Path:
    # Unlike Path's methods, os.path's never raise, and don't take "" for the current folder.
    path = os.path.expanduser(text)  # noqa: PTH111
    if not holds(path):
        raise ValueError(f"{text!r} is not a {noun}")
    return Path(path).absolute()


def _root(text: str) -> tuple[Path | S3Address]:
    return (S3Address.parse(text) if text.startswith(SCHEME) else FOLDER.parse(text),)


def _template(text: str) -> str:
    if "{{" in text or "{%" in text:
        return text
    path = _path(text, os.path.isfile, "file or a Jinja template")
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ValueError(f"{text!r} can't be read as text ({error})") from None


def _keys(text: str) -> tuple[str, ...]:
    keys = tuple(text.split())  # a comma can be part of a key
    if not keys or not all(map(KEY_PATTERN.fullmatch, keys)):
        raise ValueError("a key is one or more visible ASCII characters")
    return keys


def _generation_config(text: str) -> str | Path:
    if text in ("auto", "vllm"):
        return text
    return _path(
        text, lambda path: Path(path, "generation_config.json").is_file(), "folder with a generation config"
    )


def _json_object(text: str) -> tuple[tuple[str, object], ...]:
    with suppress(ValueError):
        if isinstance(fields := json.loads(text), dict):
            return tuple(fields.items())
    raise ValueError(f'{text!r} is not a JSON object, as in {{"temperature": 0.5}}')


def _collector(text: str) -> str | None:
    if not text:
        return None
    with suppress(ValueError):
        url = urlsplit(text if "://" in text else f"http://{text}")  # LoRAX and TGI take either
        is_bare = url.hostname and url.port != 0 and not (url.path.strip("/") or url.query or url.username)
        if is_bare and url.scheme in ("http", "https", "grpc"):
            return f"{'https' if url.scheme == 'https' else 'http'}://{url.netloc}"
    raise ValueError(
        "give the collector's OTLP/gRPC address, as in http://localhost:4317, with no path or user"
    )


def _origins(text: str) -> tuple[str, ...]:
    origins = tuple(word.rstrip("/").lower() for word in _words(text))  # as browsers send them
    if not all(re.fullmatch(r"\*|null|[a-z][a-z\d+.-]*://[^/*]+", origin) for origin in origins):
        raise ValueError(f"{text!r} is neither * nor origins such as https://example.com")
    return origins


def _log_level(text: str) -> int:
    # LoRAX and TGI also take levels for their own modules, as in "warn,text_generation_router=debug".
    name = next((word for word in _words(text.lower()) if "=" not in word), "info")
    if name not in _LOG_LEVELS:
        raise ValueError(f"{text!r} is not one of debug, info, warn, error")
    return _LOG_LEVELS[name]


TEXT = Kind("TEXT", str)
WORDS = Kind("A,B,...", _words, repeats=True)
NAMES = Kind("NAME", lambda text: (text,) if text else (), repeats=True, nargs="+")
SWITCH = _typed("", "bool", "neither true nor false")
BOOL = Kind("true|false", SWITCH.parse, nargs="?")
DTYPE = one_of(*_FLOAT_TYPES)
QUANTIZE = Kind("int8|int4", _quantize)
POOL_DTYPE = Kind("auto|int8", _pool_dtype)  # of the KV cache or of adapters
DEVICE = one_of("auto", "cpu", "cuda")
KERNELS = one_of("auto", "reference", "cpu", "gpu")
COUNT = _whole(1, 2**31 - 1)
TOKENS = Kind("N", _tokens)
SECONDS = _whole(0, 2**31 - 1)
DRAFTS = _whole(0, 32)
ROWS = _whole(0, 2**20)
SHARDS = _whole(1, _MOST_SHARDS)
PORT = _whole(0, 65535, "port")
FRACTION = _typed("F", "float", "not a number above 0 and at most 1", gt=0, le=1)
SHARE = _typed("F", "float", "not a number from 0 to below 1", ge=0, lt=1)
PART = _typed("F", "float", "not a number between 0 and 1", gt=0, lt=1)
BIAS = _typed("F", "float", "not a number above 0 and at most 100", gt=0, le=100)
FACTOR = _typed("F", "float", "not a number of at least 1", ge=1, lt=math.inf)
GRAPH_SIZES = Kind("N,N,...", _graph_sizes, repeats=True)
SIZE = Kind("SIZE", _size)
FILE = Kind("FILE", lambda text: _path(text, os.path.isfile, "file"))
FOLDER = Kind("DIR", lambda text: _path(text, os.path.isdir, "folder"))
NEW_FOLDER = Kind("DIR", lambda text: _path(text, bool, "folder's name"))
ROOTS = Kind("DIR|s3://...", _root, repeats=True)
UPLOAD_ROOT = Kind(
    "DIR|s3://...", lambda text: S3Address.parse(text) if text.startswith(SCHEME) else NEW_FOLDER.parse(text)
)
BUCKETS = Kind("BUCKET[/PREFIX],...", lambda text: tuple(map(S3Address.parse, _words(text))), repeats=True)
SOURCE = one_of("hub", "local", "s3")
SOURCES = Kind("local,hub,s3", lambda text: tuple(map(SOURCE.parse, _words(text) or [text])), repeats=True)
TEMPLATE = Kind("FILE|TEXT", _template)
KEYS = Kind("KEY", _keys, repeats=True, nargs="+")
ADMIN_KEYS = Kind("KEY", _keys, repeats=True)
TENANTS = Kind("FILE", lambda text: read_tenants(FILE.parse(text)))
GENERATION_CONFIG = Kind("auto|vllm|DIR", _generation_config)
JSON_OBJECT = Kind("JSON", _json_object)
COLLECTOR = Kind("URL", _collector)
ORIGINS = Kind("URL,...", _origins, repeats=True)
LOG_LEVEL = Kind("debug|info|warn|error", _log_level)
