"""Lists Lorikeet's public surface, one fact a line, by asking it as a user would.

To store a release's snapshot, run this file with that release's Python:

    python tests/compatibility/surface.py CHECKOUT > tests/compatibility/VERSION/surface.txt
"""

import argparse
import dataclasses
import inspect
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from importlib.metadata import entry_points
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import grpc
import httpx
import numpy as np
import yaml
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from lorikeet import client

HERE = Path(__file__).parent
KEYS = {"operator": "operator-key", "acme": "first-key", "trial": "third-key"}


def write_model_and_adapter(folder):
    """A Llama of one small layer in `model`, and a LoRA for it in `adapters/acme/local`."""
    (model := folder / "model").mkdir()
    (adapter := folder / "adapters/acme/local").mkdir(parents=True)
    random = np.random.RandomState(0)  # its numbers are the same in every version of NumPy
    layer = [f"self_attn.{name}_proj" for name in "qkvo"] + [
        f"mlp.{name}_proj" for name in ("gate", "up", "down")
    ]
    matrices = ["lm_head", "model.embed_tokens", *(f"model.layers.0.{name}" for name in layer)]
    norms = ["model.norm", "model.layers.0.input_layernorm", "model.layers.0.post_attention_layernorm"]
    tensors = {f"{name}.weight": random.randn(32, 32).astype("f") / 4 for name in matrices}
    save_file(tensors | {f"{name}.weight": np.ones(32, "f") for name in norms}, model / "model.safetensors")
    config = dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size", "max_position_embeddings"), 32)
    config |= {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 2}
    (model / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(models.BPE({chr(65 + number): number for number in range(32)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(model / "tokenizer.json"))

    name = "base_model.model.model.layers.0.mlp.down_proj.lora_{}.weight".format
    lora = {name("A"): random.randn(1, 32).astype("f"), name("B"): random.randn(32, 1).astype("f")}
    save_file(lora, adapter / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["down_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(config))


@contextmanager
def serving(folder, **variables):
    """Serve that model offline, with the stored tenants file and with `folder/cache` as the disk cache."""
    write_model_and_adapter(folder)
    flags = (
        "--model-id model --adapter-root adapters --adapter-cache cache --port 0 --grpc-port 0 --json-output"
    )
    keys = "--api-key", KEYS["operator"], "--tenant-keys", HERE / "0.1.0/tenants.toml"
    command = [sys.executable, "-m", "lorikeet", "serve", *flags.split(), *keys, "--log-level", "debug"]
    # The cache's keys depend on the hub's address.
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_ENDPOINT": "http://hub.test"} | variables
    with (log := folder / "log").open("wb") as output:
        process = subprocess.Popen(command, cwd=folder, env=environment, stderr=output)
    try:
        deadline = time.monotonic() + 180
        while not (ready := re.search(r'Ready on (http[^"]+)', log.read_text())):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
        with httpx.Client(
            base_url=ready[1], headers=bearer("operator"), trust_env=False, timeout=180
        ) as http:
            yield SimpleNamespace(http=http, log=log)
    finally:
        process.kill()
        process.wait()


def bearer(caller):
    return {"authorization": f"Bearer {KEYS[caller]}"}


def generate(server, adapter, caller="acme"):
    parameters = {"adapter_id": adapter, "max_new_tokens": 8, "details": True}
    return server.http.post(
        "/generate", json={"inputs": "ABC", "parameters": parameters}, headers=bearer(caller)
    )


def surface(checkout, server):
    spied = subprocess.check_output([sys.executable, __file__, "--command-line"], text=True).splitlines()
    parts = spied, _files(checkout), _client(), _routes(server), _grpc(server), _monitoring(server)
    return {line for part in parts for line in part}


def _command_line():
    """Run `lorikeet serve` until it finds its port taken, and note its parser and the variables it reads."""
    parse, read, lines = argparse.ArgumentParser.parse_args, type(os.environ).__getitem__, set()

    def spy_on_parser(parser, *arguments):
        for action in parser._actions:
            lines.update(f"flag {name}" for name in action.option_strings)
            for command, sub in (action.choices or {}).items():
                lines.update(f"flag {command} {name}" for name in sub._option_string_actions)
        return parse(parser, *arguments)

    def spy_on_variable(environment, name):
        frame = sys._getframe(1)
        while frame.f_globals["__name__"] in ("os", "collections.abc"):
            frame = frame.f_back
        if frame.f_globals["__name__"].startswith("lorikeet"):
            lines.add(f"variable {name}")
        return read(environment, name)

    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        patch("sys.argv", ["lorikeet", "serve", f"--port={taken.getsockname()[1]}"]),
        patch.object(argparse.ArgumentParser, "parse_args", spy_on_parser),
        patch.object(type(os.environ), "__getitem__", spy_on_variable),
        patch.dict(os.environ, PREDIBASE_MODEL_BUCKET="bucket", HF_TOKEN="", HUGGING_FACE_HUB_TOKEN=""),
        suppress(SystemExit),
    ):
        entry_points(group="console_scripts")["lorikeet"].load()()
    return lines


def _files(checkout):
    for rule in re.findall(r"^([a-z][a-z -]*):", (checkout / "Makefile").read_text(), re.MULTILINE):
        yield from (f"make {target}" for target in rule.split())
    chart = checkout / "deploy/helm/lorikeet"
    schema = json.loads((chart / "values.schema.json").read_text())
    yield from _fields("chart ", schema, schema)
    yield from _keys("chart-default ", yaml.safe_load((chart / "values.yaml").read_text()))


def _keys(path, value):
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield f"{path}.{key}"
        yield from _keys(f"{path}.{key}", inner)


def _fields(path, schema, document, seen=()):
    """The paths of a JSON schema's fields and its enums' values, whatever its types are named."""
    if not isinstance(schema, dict):
        return
    inner = [each for word in ("anyOf", "oneOf", "allOf") for each in schema.get(word, ())]
    if (ref := schema.get("$ref")) and ref not in seen:
        target, seen = document, (*seen, ref)
        for part in ref.split("/")[1:]:
            target = target[part]
        inner.append(target)
    for each in (*inner, *(schema.get(word) for word in ("items", "additionalProperties"))):
        yield from _fields(path, each, document, seen)
    for value in schema.get("enum", [schema["const"]] if "const" in schema else ()):
        yield f"{path} = {value}"
    for name, each in schema.get("properties", {}).items():
        yield f"{path}.{name}"
        yield from _fields(f"{path}.{name}", each, document, seen)


def _client():
    for name in client.__all__:
        kind = getattr(client, name)
        yield f"client {name}"
        yield from (
            f"client {name} is a {base.__name__}"
            for base in kind.__mro__[1:]
            if base.__name__ in client.__all__
        )
        for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
            yield f"client {name}.{field.name}"
        for member, value in inspect.getmembers(kind):
            if member != "__init__" and (member.startswith("_") or hasattr(Exception, member)):
                continue
            yield f"client {name}.{member}"
            parameters = inspect.signature(value).parameters.values() if inspect.isfunction(value) else ()
            for place, each in enumerate(parameters):
                where = f" at {place}" if each.kind == each.POSITIONAL_OR_KEYWORD else ""
                yield f"client {name}.{member}({each.name}){where}"
                if each.default is not each.empty:
                    yield f"client {name}.{member}({each.name}) is optional"
                for options in (
                    getattr(each.annotation, "__args__", ()) if each.kind == each.VAR_KEYWORD else ()
                ):
                    yield from (f"client {name}.{member}({key})" for key in options.__annotations__)


def _routes(server):
    document = server.http.get("/openapi.json").json()
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            yield (route := f"route {method.upper()} {path}")
            yield from (f"{route} parameter {each['name']}" for each in operation.get("parameters", ()))
            yield from (f"{route} status {status}" for status in operation["responses"])
            for part, body in {"request": operation.get("requestBody", {}), **operation["responses"]}.items():
                # All of a route's errors have one shape.
                part = part if part in ("request", "200") else "error"
                yield from (f"{route} {part} header {name.lower()}" for name in body.get("headers", ()))
                for media, content in body.get("content", {}).items():
                    label = f"{route} {part}{' stream' * ('stream' in media)} "
                    for schema in map(content.get, ("schema", "x-event-data")):
                        yield from _fields(label, schema, document)


def _grpc(server):
    address = re.search(r'gRPC on ([^"]+)', server.log.read_text())[1]
    credentials = tuple(bearer("operator").items())

    class WithKey(grpc.StreamStreamClientInterceptor):
        def intercept_stream_stream(self, call, details, requests):
            return call(details._replace(metadata=credentials), requests)

    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        pool = DescriptorPool(ProtoReflectionDescriptorDatabase(grpc.intercept_channel(channel, WithKey())))
        service = pool.FindServiceByName("lorikeet.v1.Inference")
    for method in service.methods:
        stream = "stream " * method.server_streaming
        yield f"grpc {method.full_name}({method.input_type.name}) returns {stream}{method.output_type.name}"
    messages, enums = (
        list(service.file.message_types_by_name.values()),
        list(service.file.enum_types_by_name.values()),
    )
    for message in messages:
        messages += message.nested_types
        enums += message.enum_types
        for field in message.fields:
            kind = getattr(field.message_type or field.enum_type, "name", f"type {field.type}")
            yield f"grpc {field.full_name} = {field.number}: {'repeated ' * field.is_repeated}{kind}"
    yield from (f"grpc {enum.full_name}.{one.name} = {one.number}" for enum in enums for one in enum.values)


def _monitoring(server):
    yield from (f"header {name}" for name in generate(server, "acme/local").headers)
    generate(server, "acme/absent")
    page = server.http.get("/metrics").text
    yield from (f"metric {line}" for line in re.findall(r"^# TYPE (.+)$", page, re.MULTILINE))
    for name, labels in re.findall(r"^([\w:]+)\{(.*)\}", page, re.MULTILINE):
        yield from (f"metric {name} label {label}" for label in re.findall(r'(\w+)="', labels))
    for line in server.log.read_text().splitlines():
        yield from (f"log {field}" for field in json.loads(line))


if __name__ == "__main__":
    if sys.argv[1] == "--command-line":
        print(*_command_line(), sep="\n")
    else:
        with tempfile.TemporaryDirectory() as folder, serving(Path(folder)) as server:
            print(*sorted(surface(Path(sys.argv[1]), server)), sep="\n")
