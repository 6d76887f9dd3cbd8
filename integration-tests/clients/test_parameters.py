"""Every parameter in the OpenAPI document changes what a real server answers."""

import pytest

from .common import MESSAGES, PROMPT, TOOLS

BLEND = {"ids": ["writer", "poet"], "weights": [1, 1]}
LETTERS = "[a-z]{40}"
CALLING = {"tools": TOOLS, "tool_choice": "required", "max_tokens": 200}
ENDING = {"logit_bias": {"2": 100}}  # the end token

# A value, or a value and the fields beside which it shows. Requests are seeded, and sample.
SHARED = {
    "adapter_source": ("hub", {"merged_adapters": BLEND}),
    "merged_adapters": BLEND,
    "temperature": 0.05,
    "top_k": 2,
    "top_p": 0.1,
    "typical_p": 0.1,
    "min_p": 0.9,
    "repetition_penalty": (2, {"temperature": 0}),
    "frequency_penalty": (2, {"temperature": 0}),
    "presence_penalty": (2, {"temperature": 0}),
    "seed": 2,
    "stop": list("abcd"),
    "stop_token_ids": list(range(3, 200)),
    "min_tokens": (9, {"stop_token_ids": list(range(3, 200))}),
    "bad_words": list("abcdefghijklmnopqrstuvwxyz"),
    "allowed_token_ids": [70, 71],
    "response_format": {"type": "json_object"},
    "grammar": {"type": "regex", "value": LETTERS},
    "structured_outputs": {"regex": LETTERS},
    "guided_json": {"type": "boolean"},
    "guided_regex": LETTERS,
    "guided_grammar": 'root ::= "yes" | "no"',
    "guided_choice": ["yes", "no"],
}
NATIVE = SHARED | {
    "adapter_id": "writer",
    "max_new_tokens": 2,
    "do_sample": False,
    "ignore_eos_token": (True, {"max_new_tokens": 2000}),
    "ignore_eos": (True, {"max_new_tokens": 2000}),
    "watermark": True,
    "truncate": (2, {"temperature": 0}),
    "apply_chat_template": (True, {"temperature": 0}),
    "return_full_text": True,
    "details": True,
    "logprobs_mode": ("processed_logprobs", {"details": True, "top_k": 2}),
    "decoder_input_details": (True, {"details": True}),
    "top_n_tokens": (2, {"details": True}),
    "return_k_alternatives": (2, {"details": True}),
}
OPENAI = SHARED | {
    "model": ("writer", {"temperature": 0}),
    "max_tokens": 2,
    "max_completion_tokens": 2,
    "n": 2,
    "logit_bias": {"70": 100},
    "ignore_eos_token": (True, ENDING),
    "ignore_eos": (True, ENDING),
    "return_token_ids": True,
    "prompt_logprobs": 0,
    "truncate_prompt_tokens": 2,
    "skip_special_tokens": (False, {"logit_bias": {"1": 100}}),
    "include_stop_str_in_output": (True, {"stop": list("abcd")}),
}
COMPLETIONS = OPENAI | {
    "logprobs_mode": ("processed_logprobs", {"logprobs": 0, "top_k": 2}),
    "logprobs": 0,
    "return_tokens_as_token_ids": (True, {"logprobs": 0}),
    "echo": True,
    "best_of": 2,
}
CHAT = OPENAI | {
    "logprobs": True,
    "return_tokens_as_token_ids": (True, {"logprobs": True}),
    "logprobs_mode": ("processed_logprobs", {"logprobs": True, "top_k": 2}),
    "top_logprobs": (2, {"logprobs": True}),
    "add_generation_prompt": False,
    "continue_final_message": True,
    "chat_template_kwargs": {"guideline": "Be brief."},
    "guideline": "Be brief.",
    "tools": TOOLS,
    "tool_choice": ("required", {"tools": TOOLS}),
    "tool_prompt": ("Row.", {"tools": TOOLS}),
    "parallel_tool_calls": (False, CALLING | {"logit_bias": {"2": -100}}),
}
# The clients' tests have the streams and the native `best_of`, which takes no seed; the hub's have the token.
ELSEWHERE = {"prompt", "messages", "stream", "stream_options", "best_of", "api_token"}
# These change no answer of the toy, which has no start token. tests/router/api/vllm/ has them.
ELSEWHERE |= {"add_special_tokens", "cache_salt", "priority"}
# These need a model that thinks, and a server with --reasoning-parser.
ELSEWHERE |= {"include_reasoning", "reasoning_effort", "thinking_token_budget"}


@pytest.mark.parametrize(
    ("schema", "cases"), [("Parameters", NATIVE), ("CompletionsBody", COMPLETIONS), ("ChatBody", CHAT)]
)
def test_every_parameter_takes_effect(server, schema, cases):
    def answer(fields):
        if schema == "Parameters":
            parameters = {"seed": 1, "do_sample": True, "max_new_tokens": 40} | fields
            response = server.post("/generate", {"inputs": PROMPT, "parameters": parameters})
            return response.status_code, response.json()
        path, body = "/v1/completions", {"prompt": PROMPT}
        if schema == "ChatBody":
            path, body = "/v1/chat/completions", {"messages": MESSAGES}
        response = server.post(path, body | {"seed": 1, "max_tokens": 40} | fields)
        reply = response.json()
        for call in (reply.get("choices", [{}])[0].get("message") or {}).get("tool_calls") or []:
            del call["id"]
        tokens = reply.get("usage", {}).get("total_tokens")
        return response.status_code, reply.get("choices"), reply.get("prompt_logprobs"), tokens

    documented = server.get("/openapi.json").json()["components"]["schemas"][schema]["properties"]
    assert documented.keys() - ELSEWHERE == cases.keys() - ELSEWHERE
    for name, case in cases.items():
        value, beside = case if isinstance(case, tuple) else (case, {})
        without, given = answer(beside), answer(beside | {name: value})
        assert without[0] == 200 and answer(beside) == without != given, name
        assert given[0] == 200 or name == "adapter_source", (name, given)  # the hub is off
