"""`LLM` and `run-batch` with a real shard: their numbers, and the processes that they leave."""

import json
import signal
import subprocess
import sys

import psutil
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from lorikeet import LLM, LoRARequest, SamplingParams

from ..support.judge import write_adapters
from ..support.server import PATIENCE

TOLERANCE = 2e-3
PROMPT = list(range(20, 40))
TEMPLATE = "{{ messages[0].content }}"
SCRIPT = f"""
import sys
from lorikeet import LLM, SamplingParams

llm = LLM(sys.argv[1], adapter_cache=sys.argv[2], max_batch_total_tokens=100_000, chat_template={TEMPLATE!r})
llm.chat([{{"role": "user", "content": "hi"}}], SamplingParams(structured_outputs={{"regex": "a+"}}))
print("ready", flush=True)
if sys.stdin.readline():
    llm.generate(["hi"] * 8, SamplingParams(max_tokens=None, ignore_eos=True), use_tqdm=False)
"""


@pytest.fixture(scope="module")
def adapters(toy, tmp_path_factory):
    root = tmp_path_factory.mktemp("peft")
    write_adapters(
        toy,
        {name: {"r": 8, "lora_alpha": 32, "target_modules": "all-linear"} for name in ("first", "second")},
        root,
    )
    return root


@pytest.fixture(scope="module")
def judge(toy, adapters):
    """Return PEFT's logprobs after each token, and its last hidden state."""
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(toy, dtype=torch.float32), adapters / "first", "first"
    )
    model.load_adapter(adapters / "second", "second")

    @torch.no_grad()
    def judge(ids, adapter):
        output = model.eval()(
            torch.tensor([ids]), adapter_names=[adapter or "__base__"], output_hidden_states=True
        )
        return output.logits[0].log_softmax(-1), output.hidden_states[-1][0, -1]

    plain, first, second = (judge(PROMPT, name)[0] for name in (None, "first", "second"))
    assert min((plain - first).abs().mean(), (first - second).abs().mean()) > 10 * TOLERANCE
    return judge


def test_llm_equals_peft_opens_no_port_and_closes_its_processes(toy, adapters, judge, tmp_path):
    names, me = ["second", None, "first"], psutil.Process()
    others, ports = set(me.children(recursive=True)), me.net_connections()
    loras = [name and LoRARequest(name, 1, str(adapters / name)) for name in names]
    flags = {"adapter_cache": tmp_path, "max_batch_total_tokens": 512, "chat_template": TEMPLATE}
    with LLM(toy, dtype=torch.float32, enable_lora=True, **flags) as llm:
        params = SamplingParams(n=2, seed=0, logprobs=3, prompt_logprobs=1, ignore_eos=True)
        results = llm.generate([PROMPT] * 3, params, lora_request=loras)
        embedded = llm.embed([PROMPT] * 3, lora_request=loras)
        chat = [{"role": "user", "content": "hi"}]
        (answer,) = llm.chat(chat, SamplingParams(structured_outputs={"choice": ["yes"]}))
        assert (answer.prompt, answer.outputs[0].text) == ("hi", "yes")
        assert llm.get_tokenizer().apply_chat_template(chat)["input_ids"] == answer.prompt_token_ids
        with pytest.raises(ValueError, match="prompt 0") as kept:  # as a notebook keeps its last error
            llm.generate([[9999]])
        children = set(me.children(recursive=True)) - others
        assert len(children) >= 3 and me.net_connections() == ports
        assert not any(child.net_connections() for child in children)
    assert kept and psutil.wait_procs(children, PATIENCE)[1] == []

    for name, result, vector in zip(names, results, embedded, strict=True):
        for output in result.outputs:
            expected, _ = judge(PROMPT + output.token_ids[:-1], name)
            positions = [*result.prompt_logprobs[1:], *output.logprobs]
            for row, token, position in zip(expected, PROMPT[1:] + output.token_ids, positions, strict=True):
                assert {token, int(row.argmax())} <= position.keys()
                assert [one.logprob for one in position.values()] == pytest.approx(
                    row[list(position)].tolist(), abs=TOLERANCE
                )
            for row, token, position in zip(expected, PROMPT[1:], result.prompt_logprobs[1:], strict=False):
                above = [int((row > row[token] + margin).sum()) for margin in (1e-5, -1e-5)]
                assert above[0] < position[token].rank <= above[1]
        hidden = judge(PROMPT, name)[1]
        assert vector.outputs.embedding == pytest.approx((hidden / hidden.norm()).tolist(), abs=1e-4)


@pytest.mark.parametrize(("ending", "status"), [(None, 0), (signal.SIGINT, -2), (signal.SIGKILL, -9)])
def test_a_script_without_a_guard_leaves_no_process(toy, tmp_path, ending, status):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, script, toy, tmp_path / "cache"], text=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            children = psutil.Process(process.pid).children(recursive=True)
            if ending:
                print(file=process.stdin, flush=True)
                with pytest.raises(subprocess.TimeoutExpired):
                    process.wait(0.5)
                process.send_signal(ending)
            process.stdin.close()
            assert process.wait(PATIENCE) == status
        finally:
            process.kill()
    assert len(children) >= 3 and psutil.wait_procs(children, PATIENCE)[1] == []


def test_run_batch_equals_peft(toy, adapters, judge, tmp_path):
    names, given, answered = ["second", None, "first"], tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    body = {"prompt": PROMPT, "max_tokens": 8, "logprobs": 0, "return_token_ids": True, "seed": 0}
    lines = [
        {"custom_id": str(name), "url": "/v1/completions", "body": body | {"model": name}} for name in names
    ]
    given.write_text("\n".join(map(json.dumps, lines)))
    command = [sys.executable, "-m", "lorikeet", "run-batch", "--model-id", toy, "-i", given, "-o", answered]
    flags = ["--adapter-root", adapters, "--dtype", "float32", "--max-batch-total-tokens", "512"]
    subprocess.run([*command, *flags], check=True, timeout=PATIENCE)
    for name, line in zip(names, answered.read_text().splitlines(), strict=True):
        (choice,) = json.loads(line)["response"]["body"]["choices"]
        ids = choice["token_ids"]
        expected = judge(PROMPT + ids[:-1], name)[0][len(PROMPT) - 1 :][range(len(ids)), ids]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected.tolist(), abs=TOLERANCE)
