"""Refuses parameters that a route lacks: other dialects', and those of vLLM, SGLang and transformers.

Ignoring one would give another answer than the caller asked for, so it is refused unless it changes nothing.
"""

from collections.abc import Mapping
from typing import NamedTuple

from lorikeet_router.errors import InvalidRequestError


class Foreign(NamedTuple):
    """How to treat a parameter that the route doesn't implement."""

    harmless: tuple[object, ...] = ()  # values at which it changes nothing
    instead: tuple[str, ...] = ()  # our fields that do its job; the first that the dialect has is the remedy


_LENGTH = Foreign(instead=("max_new_tokens", "max_tokens"))
_TOP_TOKENS = ("top_n_tokens", "top_logprobs", "logprobs")

# A dialect's own fields never get here, so one list serves all.
FOREIGN: Mapping[str, Foreign] = {
    # Length and stopping
    "max_completion_tokens": _LENGTH,
    "max_length": _LENGTH,
    "max_new_tokens": _LENGTH,
    "max_output_tokens": _LENGTH,
    "max_tokens": _LENGTH,
    "n_predict": _LENGTH,
    "num_predict": _LENGTH,
    "max_time": Foreign(),
    "min_length": Foreign((0,)),
    "min_new_tokens": Foreign((0,), ("min_tokens",)),
    "min_tokens": Foreign((0,)),
    "eos_token_id": Foreign(([],), ("stop_token_ids",)),
    "stop_sequences": Foreign(([],), ("stop",)),
    "stop_strings": Foreign(([],), ("stop",)),
    "stop_token_ids": Foreign(([],), ("stop",)),
    "stop_regex": Foreign(([],)),
    "repetition_detection": Foreign(),
    "exponential_decay_length_penalty": Foreign(),
    "forced_eos_token_id": Foreign(),
    # Choosing tokens
    "do_sample": Foreign((True,), ("temperature",)),
    "random_seed": Foreign(instead=("seed",)),
    "repeat_penalty": Foreign((1,), ("repetition_penalty",)),
    "best_of": Foreign((1,)),
    "dry_multiplier": Foreign((0,)),
    "dynatemp_range": Foreign((0,)),
    "encoder_no_repeat_ngram_size": Foreign((0,)),
    "encoder_repetition_penalty": Foreign((1,)),
    "mirostat": Foreign((0,)),
    "mirostat_mode": Foreign((0,)),
    "tfs_z": Foreign((1,)),
    "top_a": Foreign((0,)),
    "top_h": Foreign(),
    "top_n_sigma": Foreign((0, -1)),
    "xtc_probability": Foreign((0,)),
    "epsilon_cutoff": Foreign((0,)),
    "eta_cutoff": Foreign((0,)),
    "guidance_scale": Foreign((1,)),
    "length_penalty": Foreign((1,)),
    "min_p": Foreign((0,)),
    "n": Foreign((1,)),
    "no_repeat_ngram_size": Foreign((0,)),
    "num_beams": Foreign((1,)),
    "num_return_sequences": Foreign((1,)),
    "penalty_alpha": Foreign((0,)),
    "typical_p": Foreign((1,)),
    "use_beam_search": Foreign((False,)),
    "watermark": Foreign((False,)),
    "watermarking": Foreign((False,), ("watermark",)),
    # Constraints
    "allowed_token_ids": Foreign(),
    "bad_words": Foreign(([],)),
    "bad_words_ids": Foreign(([],), ("bad_words",)),
    "begin_suppress_tokens": Foreign(([],)),
    "custom_logit_processor": Foreign(),
    "ebnf": Foreign(),
    "force_words_ids": Foreign(([],)),
    "grammar": Foreign(),
    "guided_choice": Foreign(),
    "guided_grammar": Foreign(),
    "guided_json": Foreign(),
    "guided_regex": Foreign(),
    "guided_whitespace_pattern": Foreign(),
    "json_schema": Foreign(),
    "logit_bias": Foreign(({}, [])),
    "logits_processors": Foreign(([],)),
    "regex": Foreign(),
    "response_format": Foreign(({"type": "text"},)),
    "sequence_bias": Foreign(({}, [])),
    "structural_tag": Foreign(),
    "structured_outputs": Foreign(),
    "suppress_tokens": Foreign(([],)),
    "tools": Foreign(([],)),
    # The prompt and the adapter
    "add_special_tokens": Foreign(),
    "cache_salt": Foreign(),
    "messages": Foreign(([],)),
    "prompt_embeds": Foreign(),
    "suffix": Foreign(("",)),
    "truncate": Foreign(instead=("truncate_prompt_tokens",)),
    "truncate_prompt_tokens": Foreign(instead=("truncate",)),
    # Chat
    "add_generation_prompt": Foreign((True,)),
    "apply_chat_template": Foreign(),
    "audio": Foreign(),
    "chat_template": Foreign(),
    "chat_template_kwargs": Foreign(({},)),
    "continue_final_message": Foreign((False,)),
    "documents": Foreign(([],)),
    "enable_thinking": Foreign(instead=("chat_template_kwargs",)),
    "function_call": Foreign(("none", "auto")),
    "functions": Foreign(([],)),
    "guideline": Foreign(("",), ("chat_template_kwargs",)),
    "include_reasoning": Foreign((True,)),
    "modalities": Foreign((["text"],)),
    "moderation": Foreign(),
    "reasoning_effort": Foreign(instead=("chat_template_kwargs",)),
    "thinking_token_budget": Foreign((-1,)),
    "tool_choice": Foreign(("none", "auto")),
    "verbosity": Foreign(("medium",)),
    "web_search_options": Foreign(),
    # What the reply holds
    "decoder_input_details": Foreign((False,)),
    "details": Foreign((False,), ("logprobs",)),
    "echo": Foreign((False,), ("return_full_text",)),
    "include_stop_str_in_output": Foreign(),
    "include_usage": Foreign((False,), ("stream_options",)),
    "logprob_token_ids": Foreign(),
    "logprobs": Foreign((False,), _TOP_TOKENS),
    "n_probs": Foreign((0,), _TOP_TOKENS),
    "no_stop_trim": Foreign((False,), ("include_stop_str_in_output",)),
    "return_hidden_states": Foreign((False,)),
    "return_logprob": Foreign((False,), ("details", "logprobs")),
    "prompt_logprobs": Foreign(),
    "return_full_text": Foreign((False,)),
    "return_k_alternatives": Foreign((0,), _TOP_TOKENS),
    "return_prompt_text": Foreign((False,)),
    "return_token_ids": Foreign((False,), ("details",)),
    "return_tokens_as_token_ids": Foreign((False,)),
    "skip_special_tokens": Foreign((True,)),
    "top_logprobs": Foreign((0,), _TOP_TOKENS),
    "top_n_tokens": Foreign((0,), _TOP_TOKENS),
    # Embeddings and classification
    "embed_dtype": Foreign(("float32",)),
    "encoding_format": Foreign(("float",)),
    "endianness": Foreign(("native", "little")),
    "normalise": Foreign(instead=("normalize",)),
    "prompt_name": Foreign(),
    "raw_scores": Foreign((False,), ("function_to_apply",)),
    "truncation_side": Foreign(("left",)),
    "truncation_direction": Foreign(("Left", "left")),
    "use_activation": Foreign((True,), ("normalize", "function_to_apply")),
}


def refuse_foreign(unknown: Mapping[str, object], in_effect: Mapping[str, object]) -> None:
    """Refuse each parameter in `FOREIGN` whose value would change the answer.

    `in_effect` holds the values that the request already uses. A field that repeats one is accepted.
    """
    for name, value in unknown.items():
        if (foreign := FOREIGN.get(name)) is None:
            continue
        ours = next((field for field in foreign.instead if field in in_effect), None)
        repeated = [in_effect[field] for field in (name, ours) if field is not None and field in in_effect]
        if any(_same(value, other) for other in (*foreign.harmless, *repeated)):
            continue
        if ours is None:
            raise InvalidRequestError(f"`{name}` is not supported on this route; leave it out")
        raise InvalidRequestError(f"`{name}` would be ignored here; use `{ours}` instead")


def _same(one: object, other: object) -> bool:
    # To Python 0 equals false, but `logprobs: 0` asks for something.
    return one == other and isinstance(one, bool) == isinstance(other, bool)
