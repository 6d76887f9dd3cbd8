import asyncio
import json
import random
import re
import select
import socket
import tempfile
from contextlib import ExitStack
from contextvars import copy_context
from datetime import date, datetime, time

import jsonschema
import psutil
import pytest

from lorikeet_router.errors import GenerationError, InvalidRequestError, OverloadedError
from lorikeet_router.pipeline.request import Grammar
from lorikeet_router.structured.grammars import compiler as compiler_module
from lorikeet_router.structured.grammars.compiler import MOST_CHARACTERS
from lorikeet_router.text.config import AddedToken, Changes
from lorikeet_router.utils import helper_process
from lorikeet_router.utils.fair_share import current_tenant
from tests.support.grammars import SIZE, Rig, ids_in, load
from tests.support.tiny_tokenizers import END, USER


def schema(value):
    return Grammar("json_schema", json.dumps(value))


def regex(text):
    return Grammar("regex", text)


def slow(number):
    """A grammar that takes long to compile, since each pattern is compared with all the others."""
    return schema({"patternProperties": {f"^a{at}$": {} for at in range(3000 + number)}})


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


def test_a_mask_has_just_the_tokens_that_fit(run, rig, tokenizer):
    def fitting(rest):
        return {at for at in range(SIZE) if (raw := tokenizer.bytes_of(at)) and rest.startswith(raw)}

    constraint = run(rig.constrain(regex("hello( wörld)?")))
    (first,) = run(constraint.masks([]))
    assert (len(first), ids_in(first)) == (126, fitting(b"hello"))
    assert ids_in(run(constraint.masks(tokenizer.encode("hello")))[0]) == fitting(" wö".encode()) | rig.ends
    assert ids_in(run(constraint.masks(tokenizer.encode(" wörld")))[0]) == rig.ends


def test_drafts_get_masks_while_they_fit_and_leave_no_trace(run, rig, tokenizer):
    a, b, c = (tokenizer.id_of(letter) for letter in "abc")
    constraint = run(rig.constrain(regex("abc")))
    assert list(map(ids_in, run(constraint.masks([], [a, b, a, c])))) == [{a}, {b}, {c}]
    assert list(map(ids_in, run(constraint.masks([a], [10**6])))) == [{b}]
    with pytest.raises(InvalidRequestError, match="can't go on"):
        run(constraint.masks([c]))
    assert run(rig.accepts(regex("abc"), "abc"))


def test_an_adapter_has_its_own_tokens(run, rig, tokenizer):
    new = tokenizer.id_of("    ") + 1
    own = tokenizer.changed(Changes(tokens={new: AddedToken(content="[x]")}))
    for used, allowed in [(tokenizer, False), (own, True)]:
        constraint = run(rig.constrain(regex(r"\[x\]"), used))
        assert (new in ids_in(run(constraint.masks([]))[0])) == allowed


def test_a_renamed_token_has_its_new_text(run, rig, tokenizer):
    at = tokenizer.id_of(USER)
    as_text = tokenizer.changed(Changes(tokens={at: AddedToken(content="<think>")}))
    as_special = tokenizer.changed(Changes(tokens={at: AddedToken(content="<think>", special=True)}))
    for used, text, allowed in [
        (as_text, "<think>", True),
        (as_text, USER, False),
        (as_special, "<think>", False),
        (tokenizer, "<think>", False),
    ]:
        constraint = run(rig.constrain(regex(re.escape(text)), used))
        assert (at in ids_in(run(constraint.masks([]))[0])) == allowed


@pytest.mark.parametrize(
    ("value", "keeps_pattern"),
    [
        ({"type": "integer", "minimum": 3, "maximum": 2}, True),
        ({"type": "integer", "enum": ["a"]}, True),
        ({"type": "integer", "allOf": [{"minimum": 3}, {"maximum": 2}]}, False),
        (json.loads(slow(0).text), False),
    ],
    ids=range(4),
)
def test_a_tool_that_is_not_strict_keeps_what_can_be_enforced(run, tokenizer, value, keeps_pattern):
    rig = Rig(tokenizer, cpu_seconds=0.5)
    listed = {"n": value, "s": {"type": "string", "pattern": "^x$"}}
    text = json.dumps({"type": "object", "properties": listed, "required": ["n", "s"]})
    lenient, strict = (Grammar("lark", "start: schema_0", (("f", text, one),)) for one in (False, True))
    assert run(rig.accepts(lenient, '{"n": 1, "s": "x"}'))
    assert run(rig.accepts(lenient, '{"n": 1, "s": "y"}')) != keeps_pattern
    assert not run(rig.accepts(lenient, '{"n": 1, "s": 1}')) and not run(rig.accepts(lenient, '{"n": 1}'))
    with pytest.raises(InvalidRequestError, match="can't be enforced"):
        run(rig.constrain(strict))


def test_sentencepiece_may_start_with_the_space_that_the_text_lacks(run, tmp_path):
    rig, rng = Rig(load(tmp_path, "sentencepiece")), random.Random(0)
    assert run(rig.accepts(regex("the"), "the")) and run(rig.accepts(schema({"const": 1}), "1"))
    for pattern in (" {1,2}the", " ?the", "é|世界"):
        for _ in range(10):
            assert re.fullmatch(pattern, run(rig.draw(regex(pattern), rng)))
    continuing = run(rig.constrain(regex("the"), opens_text=False))
    assert rig.tokenizer.id_of("▁the") not in ids_in(run(continuing.masks([]))[0])


def test_json_has_no_room_to_ramble(run, rig):
    listed = {"type": "object", "properties": {"a": {"type": "integer"}}}
    for text, fits in [('{"a": 1}', True), ('{"a":1}', True), ('{"a":  1}', False), ('{\n"a": 1}', False)]:
        assert run(rig.accepts(schema(listed), text)) == fits
    assert not run(rig.accepts(schema(listed), '{"b": 1}'))
    both = {"allOf": [listed, {"properties": {"b": {}}}]}
    for open_ended in (listed | {"additionalProperties": True}, listed | {"required": ["b"]}, both):
        assert run(rig.accepts(schema(open_ended), '{"a": 1, "b": 1}'))


def test_a_recursive_schema(run, rig):
    node = {"type": "array", "items": {"$ref": "#/$defs/node"}, "maxItems": 1}
    tree, rng = {"$defs": {"node": node}, "$ref": "#/$defs/node"}, random.Random(0)
    drawn = {run(rig.draw(schema(tree), rng)) for _ in range(20)}
    assert len(drawn) > 1
    for text in drawn:
        jsonschema.validate(json.loads(text), tree)


@pytest.mark.parametrize(
    ("grammar", "reason"),
    [
        (schema({"uniqueItems": True, "x-guidance": {"lenient": True}}), "uniqueItems"),
        (schema({"$schema": "http://json-schema.org/draft-04/schema#", "contains": {}}), "contains"),
        (schema({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "oneOf"),
        (schema({"type": "string", "pattern": "^(?!a)."}), "look-around"),
        (schema({"type": "integer", "minimum": 3, "maximum": 2}), "minimum"),
        (schema({"properties": {"a": 5}, "required": [[]]}), "can't be enforced"),
        (schema({"const": "\ud800"}), "can't be enforced"),
        (schema({"$ref": "#"}), "can't be enforced"),
        (
            schema({"$ref": "#/$defs/0", "$defs": {at: {"$ref": f"#/$defs/{at + 1}"} for at in range(7000)}}),
            "nests",
        ),
        (regex("(?=a)a"), "look-around"),
        (regex(r"[^\s\S]"), "can't be enforced"),
        (regex("(" * 50_000 + ")" * 50_000), "can't be enforced"),
        (regex("a" * (MOST_CHARACTERS + 1)), f"at most {MOST_CHARACTERS} characters"),
    ],
    ids=range(13),
)
def test_what_cannot_be_enforced_is_refused(run, rig, grammar, reason):
    with pytest.raises(InvalidRequestError, match=reason) as refusal:
        run(rig.constrain(grammar))
    assert "%json" not in str(refusal.value) and len(str(refusal.value)) < 700


def test_a_ref_is_never_followed(run, rig, tmp_path):
    (tmp_path / "other.json").write_text('{"type": "null"}')
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for place in (f"http://127.0.0.1:{listener.getsockname()[1]}/a", (tmp_path / "other.json").as_uri()):
            with pytest.raises(InvalidRequestError, match="nothing is fetched"):
                run(rig.constrain(schema({"$ref": place})))
        assert select.select([listener], [], [], 0)[0] == []


def test_a_costly_grammar_is_stopped_and_holds_up_no_other(run, tokenizer):
    rig = Rig(tokenizer, cpu_seconds=0.3)

    async def both():
        await rig.constrain(regex("a"))
        stuck = asyncio.create_task(rig.constrain(slow(0)))
        await asyncio.sleep(0)
        assert await rig.accepts(regex("b"), "b")
        assert not stuck.done()
        with pytest.raises(InvalidRequestError, match="it takes over"):
            await stuck

    run(both())


def test_processes_are_shared_bounded_and_replaced(run, tokenizer, monkeypatch):
    monkeypatch.setattr(compiler_module, "_MOST_IN_USE", 3)
    monkeypatch.setattr(compiler_module, "_MOST_IDLE", 1)
    before = set(psutil.Process().children())
    rig = Rig(tokenizer)

    for letter in "aaabc":
        constraint = run(rig.constrain(regex(letter)))
    (parent,) = set(psutil.Process().children()) - before
    assert len(parent.children()) == 3
    with pytest.raises(OverloadedError):
        run(rig.constrain(regex("d")))
    rig.held.close()
    run(until(lambda: len(parent.children()) == 1))

    constraint = run(rig.constrain(regex("c")))
    for process in [*parent.children(), parent]:
        process.kill()
    run(until(lambda: not parent.is_running()))
    assert ids_in(run(constraint.masks([]))[0]) == {tokenizer.id_of("c")}
    assert run(rig.accepts(regex("c"), "c")) and not run(rig.accepts(regex("c"), END))


@pytest.fixture
def started(run, tokenizer):
    """A rig that has compiled `abc`, its constraint, and the process that forks for each grammar."""
    before, rig = set(psutil.Process().children()), Rig(tokenizer, cpu_seconds=60)
    constraint = run(rig.constrain(regex("abc")))
    (parent,) = set(psutil.Process().children()) - before
    with rig.held:
        yield rig, constraint, parent


@pytest.mark.parametrize("fault", ["kill", "terminate", "suspend"])
def test_an_answer_goes_on_when_its_process_is_lost(run, started, tokenizer, monkeypatch, fault):
    _, constraint, parent = started
    a, b, c = map(tokenizer.id_of, "abc")
    run(constraint.masks([a]))
    (fork,) = parent.children()
    getattr(fork, fault)()

    async def next_masks():
        with monkeypatch.context() as patch:
            patch.setattr(helper_process, "STALL_SECONDS", 0.05 if fault == "suspend" else 60)
            asking = asyncio.create_task(constraint.masks([b]))
            await asyncio.sleep(0)
        return await asking

    assert ids_in(run(next_masks())[0]) == {c}
    run(until(lambda: not fork.is_running()))


def test_a_stalled_fork_server_is_replaced(run, started, monkeypatch):
    rig, _, parent = started
    parent.suspend()

    async def compile_another():
        with monkeypatch.context() as patch:
            patch.setattr(helper_process, "STALL_SECONDS", 0.05)
            compiling = asyncio.create_task(rig.accepts(regex("b"), "b"))
            for _ in range(2):  # the request's task starts the compiling one
                await asyncio.sleep(0)
        return await compiling

    assert run(compile_another())
    run(until(lambda: not parent.is_running()))


def test_a_process_that_is_killed_again_and_again_is_not_the_grammars_fault(run, started):
    rig, _, parent = started

    async def kill_each():
        spared, compiling = parent.children(), asyncio.create_task(rig.constrain(slow(0)))
        while not compiling.done():
            for fork in set(parent.children()) - set(spared):
                fork.kill()
                spared.append(fork)
            await asyncio.sleep(0.01)
        await compiling

    with pytest.raises(GenerationError, match="killed by signal 9"):
        run(kill_each())


def test_tenants_share_the_compilers_and_dropped_requests_free_them(run, started, tokenizer):
    rig, _, parent = started

    async def request(tenant, grammar):
        current_tenant.set(tenant)
        with ExitStack() as held:
            await rig.compiler.constrain(grammar, tokenizer, SIZE, rig.ends, True, held)

    async def flood():
        requests = [asyncio.create_task(request("a", slow(number))) for number in range(10)]
        await until(lambda: len(parent.children()) == 1 + 3)
        await request("b", regex("b"))
        assert len(parent.children()) == 2 + 3 and not any(one.done() for one in requests)
        for one in requests:
            one.cancel()
        await until(lambda: len(parent.children()) == 2)

    run(flood())


def test_a_tenant_leaves_grammars_for_others(run, tokenizer, monkeypatch):
    monkeypatch.setattr(compiler_module, "_MOST_IN_USE", 4)
    monkeypatch.setattr(tempfile, "tempdir", "/no/such/folder")  # and none is needed
    rig = Rig(tokenizer)

    async def constrain(tenant, letters):
        current_tenant.set(tenant)
        for letter in letters:
            await rig.constrain(regex(letter))

    with pytest.raises(OverloadedError):
        run(constrain("a", "abc"), context=copy_context())
    run(constrain("b", "c"), context=copy_context())


def test_a_schema_without_a_type_means_the_one_that_its_keywords_speak_of(run, rig):
    inner = {"allOf": [{"properties": {"b": {"items": {"pattern": "^x$"}, "uniqueItems": False}}}]}
    wanted = schema({"properties": {"a": inner}, "required": ["a"]})
    assert run(rig.accepts(wanted, '{"a": {"b": ["x"]}}'))
    for text in ("3", '{"a": 3}', '{"a": {"b": 3}}', '{"a": {"b": [3]}}', '{"a": {"c": 3}}'):
        assert not run(rig.accepts(wanted, text))


@pytest.mark.parametrize(
    ("kind", "texts"),
    [
        ("date", "2024-02-29 2000-02-29 2023-02-29 1900-02-29 2024-02-30 2023-04-31 2023-12-31 0000-01-01"),
        ("time", "23:59:59.5+01:00 23:59:60Z 10:00:00z"),
        ("date-time", "0001-01-30T00:00:00Z 2023-02-29T10:00:00Z 2023-01-01T03:38:60Z"),
    ],
)
def test_dates_and_times_are_those_that_python_reads(run, rig, kind, texts):
    parse = {"date": date, "time": time, "date-time": datetime}[kind].fromisoformat
    for text in texts.split():
        try:
            is_real = parse(text) is not None
        except ValueError:
            is_real = False
        assert run(rig.accepts(schema({"type": "string", "format": kind}), f'"{text}"')) == is_real, text
