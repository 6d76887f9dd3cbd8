import asyncio

import psutil
import pytest
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from lorikeet_router.api.fields.messages import read_messages
from lorikeet_router.errors import GenerationError, TemplateError
from lorikeet_router.pipeline.request import Chat
from lorikeet_router.text.renderer import Renderer
from lorikeet_router.text.tokenizer import ChatTemplate, Tokenizer, TokenizerError
from lorikeet_router.utils.fair_share import current_tenant
from tests.support.older_tokenizers import write_json
from tests.support.tiny_tokenizers import END, USER, write_tokenizer

MESSAGES = [
    {"role": "system", "content": " Be <brief> & 'kind'.\n"},
    {"role": "user", "content": "鸚鵡 🦜\u2028{{ 1 + 1 }}", "name": "Ada"},
    {"role": "assistant", "content": "Hello", "reasoning": "Greet.", "tool_calls": None},
    {"role": "user", "content": "def f():\n    pass"},
]
TEMPLATES = [
    "{{ bos_token }}|{{ eos_token }}|{{ pad_token }}|{{ unk_token is defined }}",
    "{{ image_token }}|{{ boi_token }}",
    "  {% for m in messages %}\n    {{ m.role }}: {{ m.content | trim }}\n  {% endfor %}\n\n",
    "{{ messages | tojson }} {{ messages[0] | tojson(indent=2, sort_keys=true) }}",
    "{{ messages[1] | tojson(true, separators=(',', ':')) }}",
    "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}{{ m.name }}{% break %}{% endfor %}",
    "{% set x = 1 %}{% for m in messages %}\n {% generation %}\n{% set x = 2 %}"
    "{{ loop.index }}{{ m.content }}\n {% endgeneration %}\n{{ x }}{% endfor %}",
    "{{ tools is none }} {{ documents is none }} {{ add_generation_prompt }}",
    "{{ strftime_now('%%') }} {{ mood }}",
    "{% set ns = namespace(n=0) %}{% for m in messages %}{% set ns.n = ns.n + 1 %}{% endfor %}{{ ns.n }}",
    "{{ dict(a=1) }} {{ dict.fromkeys('ab') }} {{ messages[2].reasoning_content.split('e') }}",
]
ENDLESS = ChatTemplate("{{ 9 ** (9 ** (messages | length + 6)) > 0 }}", {})  # a single step of Python


@pytest.fixture(scope="module")
def renderer():
    return Renderer(cpu_seconds=1)


def render(renderer, template, **options):
    template = ChatTemplate(template, {}) if isinstance(template, str) else template
    return asyncio.run(renderer.render(template, Chat(read_messages(MESSAGES), **options)))


@pytest.mark.parametrize("source", TEMPLATES)
def test_templates_render_as_in_transformers(tmp_path, renderer, source):
    write_tokenizer(tmp_path, "metaspace")
    config = {"bos_token": USER, "eos_token": {"__type": "AddedToken", "content": END}, "image_token": USER}
    config |= {"tokenizer_class": "PreTrainedTokenizerFast", "extra_special_tokens": {"boi_token": END}}
    write_json(tmp_path / "tokenizer_config.json", config | {"chat_template": source})
    write_json(tmp_path / "special_tokens_map.json", {"pad_token": END, "bos_token": END})
    judge = AutoTokenizer.from_pretrained(tmp_path)
    expected = judge.apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True, mood="calm")
    assert render(renderer, Tokenizer.load(tmp_path).chat_template, variables={"mood": "calm"}) == expected


@pytest.mark.parametrize("of_strings", ["", "{{ m.content if m.content is string }}|"])
def test_a_template_that_takes_only_parts_gets_them(renderer, of_strings):
    parts = (
        "{% for part in m['content'] %}{% if part.type == 'text' %}[{{ part.text }}]{% endif %}{% endfor %}"
    )
    text = render(renderer, "{% for m in messages %}" + of_strings + parts + "{% endfor %}")
    assert text == "".join(("{}|" if of_strings else "[{}]").format(each["content"]) for each in MESSAGES)


def test_real_templates_give_transformers_ids(corpus, renderer):
    folders = sorted(corpus.glob("tokenizers/phi-3*"))
    assert folders
    for folder in folders:
        tokenizer, judge = Tokenizer.load(folder), PreTrainedTokenizerFast.from_pretrained(folder)
        for prompted in (True, False):
            text = render(renderer, tokenizer.chat_template, add_generation_prompt=prompted)
            expected = judge.apply_chat_template(MESSAGES, add_generation_prompt=prompted)["input_ids"]
            assert tokenizer.encode(text, add_special_tokens=False) == expected


def test_where_the_template_comes_from(tmp_path):
    def source(*arguments):
        template = Tokenizer.load(tmp_path, *arguments).chat_template
        return template and template.source

    write_tokenizer(tmp_path, "metaspace")
    assert source() is None
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]
    for listed, expected in [(named[:1], None), (named, "listed"), ("config", "config")]:
        write_json(tmp_path / "tokenizer_config.json", {"chat_template": listed})
        assert source() == expected
    write_json(tmp_path / "chat_template.json", {"chat_template": "json"})
    assert source() == "json"
    (tmp_path / "chat_template.jinja").write_text("jinja")
    assert source() == "jinja"
    write_json(other := tmp_path / "other.json", {"chat_template": "other"})
    assert source(other) == "other"
    assert source(other, "flag") == "flag"


def test_only_the_operators_broken_template_stops_the_start(tmp_path, renderer):
    write_tokenizer(tmp_path, "metaspace")
    with pytest.raises(TokenizerError, match=r"--chat-template is not valid Jinja \(line 2"):
        Tokenizer.load(tmp_path, chat_template="\n{% for %}")
    (tmp_path / "chat_template.jinja").write_text("{% for %}")
    with pytest.raises(TemplateError, match="Expected an expression"):
        render(renderer, Tokenizer.load(tmp_path).chat_template)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "start the server with --chat-template"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{{ dict.clear(messages[0]) }}", "no attribute 'clear'"),
        ("{{ namespace(__html__=1) }}", "can't hold '__html__'"),
        ("{{ 'a' * 2000000 }}", "far more than it was given"),
        ("{{ messages[0].content * 10**15 }}", "MemoryError"),
    ],
)
def test_a_failure_is_explained(renderer, source, message):
    with pytest.raises(TemplateError, match=message):
        render(renderer, source)


def test_an_endless_template_is_stopped_and_holds_up_nobody(renderer):
    async def both():
        chat = Chat(read_messages(MESSAGES))
        stuck = asyncio.create_task(renderer.render(ENDLESS, chat))
        await asyncio.sleep(0)
        assert await renderer.render(ChatTemplate("quick", {}), chat) == "quick"
        assert not stuck.done()
        with pytest.raises(TemplateError, match="was stopped"):
            await stuck

    asyncio.run(both())
    assert render(renderer, "still working") == "still working"


def test_a_killed_process_is_replaced_and_then_named():
    before, renderer = set(psutil.Process().children()), Renderer(cpu_seconds=60)

    async def kill_each(template, times):
        rendering = asyncio.create_task(renderer.render(template, Chat(read_messages(MESSAGES))))
        await asyncio.sleep(0)
        for _ in range(times):
            while not (new := set(psutil.Process().children()) - before):
                await asyncio.sleep(0.01)
            before.update(new)
            new.pop().kill()
        return await rendering

    assert asyncio.run(kill_each(ChatTemplate("quick", {}), 1)) == "quick"
    with pytest.raises(GenerationError, match="killed by signal 9"):
        asyncio.run(kill_each(ENDLESS, 2))


def test_a_tenant_leaves_a_process_for_others_and_dropped_requests_end_theirs():
    before, renderer = set(psutil.Process().children()), Renderer(cpu_seconds=60)

    async def request(tenant, template):
        current_tenant.set(tenant)
        return await renderer.render(template, Chat(read_messages(MESSAGES)))

    async def flood():
        stuck = [asyncio.create_task(request("a", ENDLESS)) for _ in range(8)]
        await asyncio.sleep(0)
        assert await request("b", ChatTemplate("quick", {})) == "quick"
        for one in stuck:
            one.cancel()
        while len(set(psutil.Process().children()) - before) > 1:
            await asyncio.sleep(0.01)

    asyncio.run(asyncio.wait_for(flood(), 50))
