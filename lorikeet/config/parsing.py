"""Reads the settings from a command line and the environment, or from keywords."""

import argparse
import difflib
import json
import logging
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from lorikeet.config import vllm
from lorikeet.config.other_servers import FOREIGN, REFUSED, Foreign
from lorikeet.config.rules import Notice, reconcile
from lorikeet.config.settings import SECTIONS, Settings
from lorikeet_router.config import (
    AuthConfig,
    CorsConfig,
    GenerationConfig,
    HardwareConfig,
    LimitsConfig,
    ModelConfig,
    NetworkConfig,
    RuntimeConfig,
    ServerConfig,
)
from lorikeet_router.config.flag import Flag, Kind, flags_of, variable_of
from lorikeet_router.config.values import FILE, SWITCH
from lorikeet_router.errors import LaunchError

logger = logging.getLogger(__name__)

# For a Service named x, Kubernetes gives every pod X_PORT=tcp://10.0.0.1:80.
_SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://.*")
_ROWS = (*FOREIGN, *vllm.FOREIGN)
_FOREIGN_KINDS = {name: row.kind for row in _ROWS for name in row.names.split()}
_OTHER_VARIABLES = {variable_of(name) for row in FOREIGN for name in row.names.split()} | {
    *vllm.VARIABLES.values()
}
_KEYWORD_FLAGS = {
    name
    for names in (*(flag.spellings for flag in flags_of(Settings)), *vllm.SPELLINGS.values(), _FOREIGN_KINDS)
    for name in names
    if name.startswith("--")
}
_ABOUT_CONFIG = "A YAML file of flags, as in `port: 8000`. The command line and variables win over it"
_SERVER_FIELDS = {
    flag.field for section in ServerConfig.__annotations__.values() for flag in flags_of(section)
}
_PRECISION_FIELDS = {"dtype", "quantize", "kv_cache_dtype", "adapter_dtype"}
# These describe one checkpoint, so the items under `models` don't inherit them.
_CHECKPOINT_FIELDS = {flag.field for flag in flags_of(ModelConfig)} - _PRECISION_FIELDS
_CHECKPOINT_FIELDS |= {"adapter_id", "preloaded_adapter_ids", "lora_adapters", "lora_modules"}
# What a launch's caller may set. None of these names a file, an address or a credential.
_LAUNCH_FIELDS = {flag.field for section in (HardwareConfig, LimitsConfig) for flag in flags_of(section)}
_LAUNCH_FIELDS |= {*_PRECISION_FIELDS, "revision", "rope_scaling", "rope_factor", "embedding_dim"}
_LAUNCH_FIELDS |= {"max_added_tokens", "adapter_memory", "adapter_memory_fraction"}
_LAUNCH_FIELDS |= {"model_impl", "reasoning_parser", "logprobs_mode", "override_generation_config"}

Texts = Mapping[str, list[str]]  # by the name of a flag or a variable


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Add every flag. argparse only collects their texts, so that flags and variables are parsed alike."""
    ours = set()
    parser.add_argument("--config", **_options("--config", FILE, _ABOUT_CONFIG))
    for section in SECTIONS:
        group = parser.add_argument_group(section.__doc__)
        for flag in flags_of(section):
            first, *others = flag.spellings
            meaning = flag.help + (
                f" (default: {flag.shown_default})" if flag.shown_default and flag.kind is not SWITCH else ""
            )
            group.add_argument(first, **_options(first, flag.kind, meaning))
            for other in others:
                group.add_argument(other, **_options(other, flag.kind, f"The same as {first}"))
            for other in vllm.SPELLINGS.get(flag.field, ()):
                group.add_argument(other, **_options(other, flag.kind, argparse.SUPPRESS))
            ours.update(flag.spellings)
    for name, kind in _FOREIGN_KINDS.items():
        if name.startswith("--") and name not in ours:
            parser.add_argument(name, **_options(name, kind, argparse.SUPPRESS))


def _options(spelling: str, kind: Kind, meaning: str) -> dict[str, Any]:
    options: dict[str, Any] = {"dest": spelling, "help": meaning, "default": []}
    if spelling.startswith("--no-"):
        return options | {"action": "append_const", "const": "false"}
    if kind is SWITCH:
        return options | {"action": "append_const", "const": "true"}
    options |= {"action": "extend" if kind.nargs == "+" else "append", "metavar": kind.placeholder}
    return options | {"nargs": kind.nargs} | ({"const": "true"} if kind.nargs == "?" else {})


def read_settings(
    arguments: Mapping[str, list[str]], environment: Mapping[str, str], *, serving: bool = True
) -> tuple[Settings, list[Notice]]:
    """Read the command line, then the environment, then the file of --config.

    Notices are returned, as the log isn't set up yet.
    """
    notices: list[Notice] = []
    variables = {}
    for name in sorted({name for flag in flags_of(Settings) for name in flag.variables} | _OTHER_VARIABLES):
        text = environment.get(name, "")
        if name.endswith("PORT") and _SERVICE_LINK.fullmatch(text):
            notices.append((logging.INFO, f"{name} is ignored: {text} is a service's address, not a port"))
        elif text:  # charts and compose files leave a variable empty to unset it
            variables[name] = [text]
    layers, items = [_in_our_words(arguments), variables], []
    if paths := arguments.get("--config"):
        from lorikeet.config.file import read_config_file  # other starts shouldn't wait for PyYAML

        flags, models = read_config_file(_value("--config", FILE, paths))
        layers, items = [*layers, _checked(flags)], list(map(_checked, models))
    values, origins = _parse(layers, notices)
    own = _CHECKPOINT_FIELDS & values.keys()
    inherited = {field: value for field, value in values.items() if field not in own}
    if values.get("allow_model_launch"):
        values["configure"] = partial(_launched, inherited, origins, environment)
        values["starts_empty"] = not own
    if not items:
        return _settings(values, origins, environment, serving, notices), notices

    if own and "model_id" not in own:
        raise LaunchError(
            f"{origins[min(own)]} is about one model; put it in that model's item under `models`"
        )
    every = [_settings(values, origins, environment, serving, notices)] if own else []
    for number, item in enumerate(items, start=1):
        its_values, its_origins = _parse([item], notices)
        if "model_id" not in its_values:
            raise LaunchError(f"item {number} under `models` names no model; give it a `model-id`")
        for field in sorted(_SERVER_FIELDS & its_values.keys()):
            raise LaunchError(
                f"{its_origins[field]} is the server's, and not a model's; move it out of `models`"
            )
        its_origins = {field: origins[field] for field in inherited if field in origins} | its_origins
        every.append(_settings(inherited | its_values, its_origins, environment, serving, notices))
    served = tuple(one.runtime for one in every)
    return replace(every[0], models=served, configure=values.get("configure")), list(dict.fromkeys(notices))


def _launched(
    inherited: dict[str, Any],
    origins: dict[str, str],
    environment: Mapping[str, str],
    chosen: Mapping[str, object],
    sent: Mapping[str, object],
) -> RuntimeConfig:
    """A launched model's config. Like an item under `models`, it inherits the flags of the top level."""
    given = _checked(_as_texts(sent))
    for flag in flags_of(Settings):
        names = _given(given, [*flag.spellings, *vllm.SPELLINGS.get(flag.field, ())])
        if names and flag.field not in _LAUNCH_FIELDS:
            raise LaunchError(
                f"a launch may not set {variable_of(names[0]).lower()}; give it to the server as a flag"
            )
    notices: list[Notice] = []
    values, its_origins = _parse([given, _as_texts(chosen)], notices)
    for level, notice in notices:
        logger.log(level, "%s", notice)
    its_origins = {field: origins[field] for field in inherited if field in origins} | its_origins
    return reconcile(Settings(**inherited | values), its_origins, environment)[0].runtime


def _parse(layers: list[Texts], notices: list[Notice]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return each field's value from the first layer that sets it, and the flag or variable that did."""
    for name in _FOREIGN_KINDS:
        notices += _judge_foreign(
            name, {key: texts for one in layers[::-1] for key, texts in one.items() if texts}
        )
    values, origins = {}, {}
    for flag in flags_of(Settings):
        spellings = [*flag.spellings, *vllm.SPELLINGS.get(flag.field, ()), *flag.variables]
        for texts in layers:
            names = _given(texts, spellings)
            if not names and (names := _given(texts, [vllm.VARIABLES.get(flag.field, "")])):
                notices.append((logging.INFO, f"{names[0]} stands in for {flag.spellings[0]}"))
            if not names:
                continue
            values[flag.field], origins[flag.field] = _agreed_value(flag, names, texts), names[0]
            if not flag.kind.repeats and len(set(texts[names[0]])) > 1:
                notices.append(
                    (logging.INFO, f"{names[0]} is given more than once, and only the last counts")
                )
            if flag.field == "tenant_keys":
                values["tenants_file"] = _value(names[0], FILE, texts[names[0]])
            break
    return values, origins


def _settings(
    values: dict[str, Any],
    origins: dict[str, str],
    environment: Mapping[str, str],
    serving: bool,
    notices: list[Notice],
) -> Settings:
    if not serving or values.get("download_only"):
        unused = [
            origins[flag.field]
            for section in (GenerationConfig, NetworkConfig, AuthConfig, CorsConfig)
            for flag in flags_of(section)
            if origins.get(flag.field, "").startswith("-")
        ]
        if not serving and values.pop("download_only", False):
            unused.append(origins["download_only"])
        notices += [(logging.INFO, f"{name} is ignored: no server is started") for name in unused]
    settings, remarks = reconcile(Settings(**values), origins, environment)
    notices += remarks
    return settings


def _in_our_words(given: Texts) -> Texts:
    return {
        name: [vllm.VALUES.get(name, {}).get(text, text) for text in texts] for name, texts in given.items()
    }


def _checked(given: Texts) -> Texts:
    """Refuse unknown names among flags that didn't go through argparse, and resolve those with `no-`."""
    checked = {}
    for name, texts in given.items():
        if name not in _KEYWORD_FLAGS:
            near = difflib.get_close_matches(name, _KEYWORD_FLAGS, n=1)
            advice = f"did you mean {variable_of(near[0]).lower()}?" if near else "see lorikeet serve --help"
            raise LaunchError(f"unknown setting {variable_of(name).lower()} ({advice})")
        if name.startswith("--no-"):
            texts = ["false"] if texts and _value(name, SWITCH, texts) else []
        checked[name] = texts
    return _in_our_words(checked)


def settings_from_keywords(**flags: object) -> Settings:
    """Read flags given as keywords, as in `max_total_tokens=4096` or vLLM's `tensor_parallel_size=2`.

    A value is what the command line takes, as text or as a Python value, and a list repeats the flag. None
    means the default. Flags' environment variables are not read, since they describe the server's own model.
    """
    gpus = {name: text for name, text in os.environ.items() if name.endswith("_VISIBLE_DEVICES")}
    settings, notices = read_settings(_checked(_as_texts(flags)), gpus)
    for level, notice in notices:
        logger.log(level, "%s", notice)
    return settings


def _as_texts(keywords: Mapping[str, object]) -> Texts:
    return {
        "--" + keyword.replace("_", "-"): [
            json.dumps(item, default=str) if isinstance(item, dict | bool) else str(item)
            for item in (value if isinstance(value, list | tuple) else [value])
            if item is not None
        ]
        for keyword, value in keywords.items()
    }


def _given(texts: Mapping[str, list[str]], names: Iterable[str]) -> list[str]:
    return [name for name in names if texts.get(name)]


def _agreed_value(flag: Flag, names: list[str], texts: Mapping[str, list[str]]) -> Any:
    """The flag's value. If it is given under several spellings, they must agree."""
    first, *others = [_value(name, flag.kind, texts[name]) for name in names]
    if any(other != first for other in others):
        both = " and ".join(f"{name} {texts[name][-1]}" for name in names)
        raise LaunchError(f"{both} set the same thing; leave one out")
    return first


def _value(name: str, kind: Kind, texts: list[str]) -> Any:
    try:
        for text in texts:
            text.encode()
        parsed = [kind.parse(text) for text in texts]
    except UnicodeEncodeError:
        raise LaunchError(f"{name} isn't valid UTF-8; retype it, or rename what it names") from None
    except ValueError as error:
        raise LaunchError(f"{name if name.startswith('-') else f'the variable {name}'}: {error}") from None
    return sum(parsed, ()) if kind.repeats else parsed[-1]


def _judge_foreign(spelling: str, texts: Mapping[str, list[str]]) -> list[Notice]:
    """Refuse another server's flag or return its notice, if it is given."""
    for name in _given(texts, [spelling, variable_of(spelling)])[:1]:
        kind, text = _FOREIGN_KINDS[spelling], ",".join(texts[name])
        if _value(name, kind, texts[name]) is False and kind is SWITCH:
            continue
        for row in _rows_about(spelling, text)[:1]:
            if row.verdict is REFUSED:
                raise LaunchError(f"{name} {text} is refused: {row.reason}")
            return [(row.verdict.value, f"{name} is ignored: {row.reason}")]  # its value may be a secret
    return []


def _rows_about(spelling: str, text: str) -> list[Foreign]:
    return [row for row in _ROWS if spelling in row.names.split() and re.fullmatch(row.only, text, re.S)]
