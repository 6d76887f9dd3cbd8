"""Bodies and replies to show, by their captions. `make demo` has all of the adapters but `sentiment`."""

from collections.abc import Mapping

Examples = Mapping[str, object]

_PROMPT = "The sky is"
_MESSAGES = [{"role": "user", "content": "Why is the sky blue?"}]
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_BLEND = {"ids": ["pirate", "json"], "weights": [0.8, 0.6], "merge_strategy": "cat"}
_TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": _CITY}}]
_OPENAI_STREAM = {"stream": True, "stream_options": {"include_usage": True}}


def _generate(**parameters: object) -> dict[str, object]:
    return {"inputs": _PROMPT, "parameters": {**parameters, "max_new_tokens": 16}}


def _chat(**fields: object) -> dict[str, object]:
    return {"messages": _MESSAGES, "max_tokens": 48, **fields}


GENERATE_STREAM: Examples = {
    "The base model": _generate(),
    "An adapter": _generate(adapter_id="pirate"),
    "A blend of adapters": _generate(merged_adapters=_BLEND),
    "Sampling, with the likeliest tokens": _generate(
        temperature=0.7, top_n_tokens=2, return_k_alternatives=2
    ),
    "A JSON schema": _generate(grammar={"type": "json", "value": _CITY}),
}
GENERATE: Examples = {
    **GENERATE_STREAM,
    "The prompt's logprobs": _generate(decoder_input_details=True),
    "The better of two": _generate(do_sample=True, best_of=2, details=True),
}
ROOT: Examples = {"One result": _generate(), "A stream": _generate(details=True) | {"stream": True}}
CHAT: Examples = {
    "The base model": _chat(),
    "An adapter, with logprobs": _chat(model="pirate", logprobs=True, top_logprobs=2),
    "A stream": _chat(**_OPENAI_STREAM),
    "A JSON schema": _chat(
        response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": _CITY}}
    ),
    "A tool call": _chat(tools=_TOOLS, tool_choice="required"),
    "A streamed tool call": _chat(tools=_TOOLS, tool_choice="required", stream=True),
}
COMPLETIONS: Examples = {
    "The base model": {"prompt": _PROMPT, "max_tokens": 16},
    "An adapter, streamed": {"prompt": _PROMPT, "model": "pirate", "max_tokens": 16, **_OPENAI_STREAM},
    "Scoring a text": {"prompt": _PROMPT, "max_tokens": 0, "echo": True, "logprobs": 1},
    "Two answers, as ids too": {"prompt": _PROMPT, "max_tokens": 16, "n": 2, "return_token_ids": True},
}
INVOCATIONS: Examples = {**ROOT, "A chat": _chat(), "A completion": COMPLETIONS["The base model"]}
TOKENIZE: Examples = {"A text": {"inputs": _PROMPT}}
CHAT_TOKENIZE: Examples = {"A conversation": {"messages": _MESSAGES}}
EMBED: Examples = {
    "The base model": {"inputs": _PROMPT},
    "An adapter, and the mean": {"inputs": _PROMPT, "parameters": {"adapter_id": "sql", "pooling": "mean"}},
}
EMBEDDINGS: Examples = {
    "Two texts": {"input": [_PROMPT, "The sea is"]},
    "An adapter, in base64": {"input": _PROMPT, "model": "sql", "encoding_format": "base64"},
}
CLASSIFY: Examples = {"A review": {"inputs": "I loved it", "parameters": {"adapter_id": "sentiment"}}}
CLASSIFY_BATCH: Examples = {
    "Two reviews": {"inputs": ["I loved it", "Dull"], "parameters": {"adapter_id": "sentiment", "top_k": 1}}
}
LOAD: Examples = {"Another name for an adapter": {"lora_name": "captain", "lora_path": "pirate"}}
UNLOAD: Examples = {"That name": {"lora_name": "captain"}}

RESULT = {"generated_text": " blue."}
TOKENS = [{"id": 1, "text": " sky", "piece": "Ġsky", "start": 3, "stop": 7}]
LABELS = [{"label": "positive", "score": 0.75}, {"label": "negative", "score": 0.25}]
