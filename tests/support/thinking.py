"""A scripted server whose adapters have the published chat templates of models that think."""

import json
from contextlib import contextmanager
from importlib.metadata import distribution
from pathlib import Path

from starlette.testclient import TestClient

from lorikeet_router.text.tokenizer import Tokenizer
from tests.support.fake_engine import FakeEngine, write_adapter
from tests.support.live_app import TEMPLATE, make_app
from tests.support.tiny_tokenizers import END, write_tokenizer

_FOLDER = Path(distribution("trl").locate_file("trl/chat_templates"))
# Qwen3 opens its thoughts itself, and R1's template does it in the prompt.
TEMPLATES = {
    "qwen3": (_FOLDER / "qwen3.jinja").read_text().replace("<|im_end|>", END),
    "r1": (_FOLDER / "deepseek_r1_distill.jinja").read_text(),
    "llama3": (_FOLDER / "llama3_1.jinja").read_text(),
    "plain": TEMPLATE,
}
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
OSLO = '{"city": "Oslo"}'
CALL = f'<tool_call>\n{{"name": "weather", "arguments": {OSLO}}}\n</tool_call>'


class Server:
    def __init__(self, client, engine, backend):
        self.client, self.engine, self.backend = client, engine, backend

    def says(self, text):
        self.engine.script = self.backend.encode(text + END).ids

    @property
    def job(self):
        return self.engine.jobs[-1]

    @property
    def prompt(self):
        return self.backend.decode(list(self.job.prompt), skip_special_tokens=False)


@contextmanager
def thinking_server(folder, tags="added", kind="byte-level", **flags):
    """`tags` are "added" tokens as in Qwen3, "special" ones, or "spelled" in ordinary tokens."""
    backend, engine = write_tokenizer(folder / "model", kind), FakeEngine()
    if tags != "spelled":
        (backend.add_tokens if tags == "added" else backend.add_special_tokens)(["<think>", "</think>"])
    backend.save(str(folder / "model" / "tokenizer.json"))
    (folder / "model" / "tokenizer_config.json").write_text(json.dumps({"eos_token": END, "bos_token": END}))
    for name, template in TEMPLATES.items():
        (write_adapter(folder / "adapters" / name, name.encode()) / "chat_template.jinja").write_text(
            template
        )
    tokenizer = Tokenizer.load(folder / "model", chat_template=TEMPLATE)
    limits = {"max_input_tokens": 3000, "max_total_tokens": 3200}
    with TestClient(make_app(folder, engine, tokenizer, **limits | flags)) as client:
        yield Server(client, engine, backend)
