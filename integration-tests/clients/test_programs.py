"""Programs that drive a whole server: a load generator and an evaluation harness."""

import json

from transformers import AutoTokenizer

from tests.support.shard_rig import CLEARLY_WRONG, FLOAT32_TOLERANCE

QUESTIONS = [
    {"text": "The keeper rowed to the", "choices": ["village", "lighthouse at dawn"], "label": 0},
    {"text": "She bought 12", "choices": ["eggs", "äpplen, 世界", "lamps"], "label": 1},
    {"text": "Why?", "choices": ["Because of the storm of 1987.", "No"], "label": 0},
]


def test_guidellm_measures_an_adapter(run, server, model, tmp_path):
    run(
        "guidellm",
        "run",
        f"--backend=kind=openai_http,target={server.url},model=poet",
        f"--tokenizer=kind=hf_auto,model={model}",
        "--profile=kind=concurrent,streams=2",
        "--constraint=kind=max_requests,count=8",
        "--data=kind=synthetic_text,prompt_tokens=8,output_tokens=4",
        "--output=kind=json,path=report.json",
        "--disable-console",
    )
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert requests["errored"] == []
    assert [request["output_tokens"] for request in requests["successful"]] == [4] * 8
    assert all(request["time_to_first_token_ms"] > 0 for request in requests["successful"])


def test_lm_eval_gets_pefts_log_likelihoods(run, server, model, judge, tmp_path):
    (tmp_path / "questions.jsonl").write_text("".join(json.dumps(one) + "\n" for one in QUESTIONS))
    task = {
        "task": "keeper",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "questions.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "keeper.yaml").write_text(json.dumps(task))
    run(
        "lm_eval",
        "--model=local-completions",
        f"--model_args=model=writer,base_url={server.url}/v1/completions,tokenizer={model}",
        f"--tasks={tmp_path / 'keeper.yaml'}",
        "--batch_size=4",
        "--output_path=results",
        "--log_samples",
    )
    (samples,) = tmp_path.glob("results/*/samples_keeper_*.jsonl")
    encode = AutoTokenizer.from_pretrained(model).encode

    def likelihood(text, choice, adapter):
        ids = encode(f"{text} {choice}")[len(encode(text)) :]
        return judge.logprobs(text, ids, adapter)[range(len(ids)), ids].sum().item()

    lines = samples.read_text().splitlines()
    for question, line in zip(QUESTIONS, lines, strict=True):
        for choice, (score, _) in zip(question["choices"], json.loads(line)["filtered_resps"], strict=True):
            assert abs(float(score) - likelihood(question["text"], choice, "writer")) < FLOAT32_TOLERANCE
            assert abs(float(score) - likelihood(question["text"], choice, None)) > CLEARLY_WRONG
