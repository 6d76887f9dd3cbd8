"""The `LLM` class."""

import itertools
import os
import random
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, Self

from tqdm.auto import tqdm

from lorikeet.llm import inputs
from lorikeet.llm.background import BackgroundRuntime
from lorikeet.llm.calls import Call, Classify, Embed, Generate, Result
from lorikeet.llm.inputs import Adapter, LoRARequest, PoolingParams, Prompt, SamplingParams, Tokenization
from lorikeet.llm.keywords import runtime_config
from lorikeet.llm.outputs import ClassificationRequestOutput, EmbeddingRequestOutput, RequestOutput
from lorikeet.offline import for_each, requests_at_once
from lorikeet_router.adapters.ids import AdapterName
from lorikeet_router.errors import AdapterError, InvalidRequestError, RequestError

Prompts = Prompt | Iterable[Prompt]
Adapters = Adapter | Sequence[Adapter]
Conversation = Sequence[Mapping[str, Any]]
UseTqdm = bool | Callable[..., Any]  # a callable makes the bar, in place of tqdm


class LLM:
    """A model that runs beside this program, without a server. It has the interface of vLLM's `LLM`.

    The keywords are the flags of `lorikeet serve`, or vLLM's. With `seed`, requests that bring no seed of
    their own draw the same tokens in every run of the program.

    Each method returns one result for each prompt, in order. Its parameters and its adapter are given once
    for all prompts, or as a list with one for each. An adapter is a name, a folder or a `LoRARequest`.
    Bad input raises ValueError, and a failure of the model raises RuntimeError.
    """

    def __init__(self, model: str | os.PathLike[str], *, seed: int | None = None, **flags: Any) -> None:
        self._seeds = None if seed is None else random.Random(int(seed))
        self._request_ids = itertools.count()
        self._background = BackgroundRuntime(runtime_config(os.fspath(model), flags))
        self._close = weakref.finalize(self, self._background.close)  # which also runs at exit

    def close(self) -> None:
        """Stop the model's processes. This also happens when the `LLM` is deleted, or the program ends."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def generate(
        self,
        prompts: Prompts,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: UseTqdm = True,
        lora_request: Adapters = None,
        adapter: Adapters = None,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: Tokenization | None = None,
    ) -> list[RequestOutput]:
        """Continue each prompt: a text, a list of token ids, or a dict with either."""
        bodies = self._with_sampling(_prompt_bodies(prompts, tokenization_kwargs), sampling_params)
        if priority is not None:
            for body, own in zip(bodies, inputs.one_for_each("priority", priority, len(bodies)), strict=True):
                body["priority"] = inputs.as_json(own)
        return self._run(Generate, bodies, adapter, lora_request, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: UseTqdm = True,
        lora_request: Adapters = None,
        *,
        adapter: Adapters = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Tokenization | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list. As in vLLM, calls of `tools` stay in the text."""
        if chat_template is not None or chat_template_content_format not in ("auto", "string"):
            raise ValueError(
                "a model has one chat template, which gets text; set it by LLM(chat_template=...)"
            )
        listed: list[Any] = [messages] if isinstance(messages, str | Mapping) else list(messages)
        conversations = [listed] if listed and isinstance(listed[0], Mapping) else listed
        options = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "tool_choice": "none",  # the model is shown the tools, and its text is neither held nor parsed
            "chat_template_kwargs": chat_template_kwargs,
        }
        shared = inputs.as_json(options) | inputs.tokenization_fields(tokenization_kwargs)
        bodies = [shared | {"messages": inputs.as_json(one)} for one in conversations]
        return self._run(
            Generate, self._with_sampling(bodies, sampling_params), adapter, lora_request, use_tqdm
        )

    def embed(
        self,
        prompts: Prompts,
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        use_tqdm: UseTqdm = True,
        lora_request: Adapters = None,
        adapter: Adapters = None,
        tokenization_kwargs: Tokenization | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """Embed each prompt. By default that is its last token's final hidden state, scaled to length 1."""
        bodies = _pooling_bodies(prompts, pooling_params, tokenization_kwargs)
        return self._run(Embed, bodies, adapter, lora_request, use_tqdm)

    def classify(
        self,
        prompts: Prompts,
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        use_tqdm: UseTqdm = True,
        lora_request: Adapters = None,
        adapter: Adapters = None,
        tokenization_kwargs: Tokenization | None = None,
    ) -> list[ClassificationRequestOutput]:
        """Score each prompt with an adapter that has a classification head."""
        bodies = _pooling_bodies(prompts, pooling_params, tokenization_kwargs)
        return self._run(Classify, bodies, adapter, lora_request, use_tqdm)

    def get_tokenizer(self) -> Any:
        """Load the base model's tokenizer with transformers."""
        from transformers import AutoTokenizer  # slow to import, and needed for nothing else

        runtime = self._background.runtime
        tokenizer = AutoTokenizer.from_pretrained(runtime.tokenizer.origin.folder)
        tokenizer.chat_template = runtime.config.model.chat_template or tokenizer.chat_template
        return tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """Return the parameters of a call that gives none. They follow `generation_config`."""
        fields: dict[str, Any] = self._background.runtime.pipeline.defaults.of_model
        if "max_new_tokens" in fields:
            fields["max_tokens"] = fields.pop("max_new_tokens")
        return SamplingParams(**fields)

    def _with_sampling(self, bodies: list[dict[str, Any]], given: object) -> list[dict[str, Any]]:
        fields_of, defaults = (
            cache(inputs.sampling_fields),
            self._background.runtime.pipeline.defaults.of_model,
        )
        for body, params in zip(
            bodies, inputs.one_for_each("sampling_params", given, len(bodies)), strict=True
        ):
            if not isinstance(params, SamplingParams | None):
                raise TypeError(f"sampling_params must be SamplingParams, and is a {type(params).__name__}")
            if params is not None or "max_new_tokens" not in defaults:  # else the pipeline fills in all
                body.update(fields_of(params))
            if self._seeds is not None:
                body.setdefault("seed", self._seeds.getrandbits(63))
        return bodies

    def _run(
        self,
        kind: type[Call[Result]],
        bodies: list[dict[str, Any]],
        adapter: Adapters,
        lora_request: Adapters,
        use_tqdm: UseTqdm,
    ) -> list[Result]:
        if adapter is not None and lora_request is not None:
            raise ValueError("`adapter` and `lora_request` both choose the adapter; give one of them")
        config, calls = self._background.runtime.config, []
        name_of: Callable[[Any], AdapterName] = cache(partial(inputs.adapter_name, config=config))
        argument = ("adapter", adapter) if lora_request is None else ("lora_request", lora_request)
        for at, given in enumerate(inputs.one_for_each(*argument, len(bodies))):
            lora = given if isinstance(given, LoRARequest) else None
            name = None if given is None else name_of(lora.lora_path if lora else given)
            try:
                calls.append(kind(bodies[at], name, lora, config))
            except InvalidRequestError as error:
                raise ValueError(f"prompt {at}: {error}") from None
        results: dict[int, Result] = {}
        make_bar = use_tqdm if callable(use_tqdm) else partial(tqdm, disable=not use_tqdm)
        with make_bar(total=len(calls), desc="Processed prompts") as bar:
            # The bar is drawn on the caller's thread, since a notebook ties output to the thread's cell.
            self._background.run(
                self._run_all(calls, results),
                lambda: len(results) > bar.n and bar.update(len(results) - bar.n),
            )
        return [results[at] for at in range(len(calls))]

    async def _run_all(self, calls: Sequence[Call[Result]], results: dict[int, Result]) -> None:
        runtime = self._background.runtime
        request_ids = [str(next(self._request_ids)) for _ in calls]

        async def check(at: int) -> None:
            with _blaming(at):
                await calls[at].check(runtime.pipeline)

        async def run(at: int) -> None:
            with _blaming(at):
                results[at] = await calls[at].run(runtime.pipeline, request_ids[at])

        # An adapter's prompts run together, so that it is loaded once however many adapters there are.
        order = sorted(range(len(calls)), key=lambda at: name.id if (name := calls[at].adapter) else "")
        at_once = requests_at_once(runtime.config)
        await for_each(check, order[at_once:], at_once)  # or a bad prompt might show only after hours of work
        await for_each(run, order, at_once)


@contextmanager
def _blaming(at: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        kind = InvalidRequestError if isinstance(error, InvalidRequestError | AdapterError) else RequestError
        raise kind(f"prompt {at}: {error}") from None


def _prompt_bodies(prompts: Prompts, tokenization: Tokenization | None) -> list[dict[str, Any]]:
    shared = inputs.tokenization_fields(tokenization)
    return [shared | inputs.prompt_fields(prompt) for prompt in inputs.prompt_list(prompts)]


def _pooling_bodies(
    prompts: Prompts, given: object, tokenization: Tokenization | None
) -> list[dict[str, Any]]:
    bodies = _prompt_bodies(prompts, tokenization)
    each = inputs.one_for_each("pooling_params", given, len(bodies))
    return [inputs.as_json(params or {}) | body for body, params in zip(bodies, each, strict=True)]
