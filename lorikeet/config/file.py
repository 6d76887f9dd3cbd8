"""Reads the YAML file of --config into the texts that a command line would give."""

import json
from pathlib import Path
from typing import NamedTuple

import yaml

from lorikeet_router.errors import LaunchError

Texts = dict[str, list[str]]  # by the name of a flag


class ConfigFile(NamedTuple):
    flags: Texts
    models: list[Texts]  # the entries under `models`


def read_config_file(path: Path) -> ConfigFile:
    """Take scalars as they are typed, since YAML would turn the key 0123 into 83, and `off` into false."""
    try:
        root = yaml.compose(path.read_bytes(), yaml.SafeLoader)
        if root is None:
            return ConfigFile({}, [])
        nodes = _by_flag(root)
        models = nodes.pop("--models", None)
        if models is not None and not isinstance(models, yaml.SequenceNode):
            raise _mistake(models, "`models` must be a list, with the flags of one model in each item")
        return ConfigFile(_texts(nodes), [_texts(_by_flag(one)) for one in models.value] if models else [])
    except OSError as error:
        raise LaunchError(f"--config {path} can't be read ({error.strerror})") from None
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a key
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise LaunchError(f"--config {path}, line {line}: {error.problem}") from None
    except yaml.YAMLError:
        raise LaunchError(f"--config {path} is not text in UTF-8; save it in that encoding") from None


def _by_flag(mapping: yaml.Node) -> dict[str, yaml.Node]:
    if not isinstance(mapping, yaml.MappingNode):
        raise _mistake(mapping, "write each flag on a line of its own, as in `port: 8000`")
    own = [key for key, _ in mapping.value if key.value != "<<"]
    names = list(map(_flag_name, own))
    for at, name in enumerate(names):
        if name in names[:at]:
            raise _mistake(own[at], f"{name} is given twice; keep one, or give it a list")
    yaml.SafeLoader("").flatten_mapping(mapping)  # resolves `<<: *anchor`, whose keys come first
    return {_flag_name(key): value for key, value in mapping.value}


def _flag_name(key: yaml.Node) -> str:
    return "--" + str(key.value).strip().lstrip("-").replace("_", "-")


def _texts(nodes: dict[str, yaml.Node]) -> Texts:
    return {
        name: [
            item.value if isinstance(item, yaml.ScalarNode) else _as_json(item)
            for item in (node.value if isinstance(node, yaml.SequenceNode) else [node])
            if not item.tag.endswith(":null")
        ]
        for name, node in nodes.items()
    }


def _as_json(node: yaml.Node) -> str:
    return json.dumps(yaml.safe_load(yaml.serialize(node)), default=str)


def _mistake(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
