"""The path behind every dialect: admit, fetch the adapter, render and tokenise, check the limits, submit."""

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from lorikeet_router.adapters.ids import AdapterName, BlendName
from lorikeet_router.adapters.registry import AdapterRegistry
from lorikeet_router.adapters.store import Adapter, AdapterStore
from lorikeet_router.config import RouterConfig
from lorikeet_router.engine.interface import Job, TokenEngine
from lorikeet_router.errors import AdapterError, ContextOverflowError, GenerationError, InvalidRequestError
from lorikeet_router.pipeline.admission import Admission
from lorikeet_router.pipeline.context import RequestContext
from lorikeet_router.pipeline.generation import Generation
from lorikeet_router.pipeline.request import Chat, Grammar, PoolRequest, Request, Tokenized
from lorikeet_router.structured.grammars.compiler import Compiler
from lorikeet_router.structured.tools.grammar import calls_grammar
from lorikeet_router.structured.tools.prompt import Prompter
from lorikeet_router.structured.tools.syntax import CallSyntax
from lorikeet_router.text.renderer import Renderer
from lorikeet_router.text.tokenizer import Tokenizer
from lorikeet_router.text.tokenizer_pool import TokenizerPool
from lorikeet_router.utils.concurrency import gather, yield_to_loop


class PoolingOutput(NamedTuple):
    vectors: list[list[float]]  # as the engine gives them
    prompt_tokens: int  # of all prompts together
    adapter: Adapter | None

    @property
    def labels(self) -> tuple[str, ...]:
        return () if self.adapter is None else self.adapter.traits.labels


class Pipeline:
    def __init__(
        self,
        config: RouterConfig,
        engine: TokenEngine,
        tokenizer: Tokenizer,
        adapters: AdapterStore,
        catalog: AdapterRegistry,
        admission: Admission,
    ) -> None:
        self._config = config
        self._engine = engine
        self._tokenizer = tokenizer
        self._adapters = adapters
        self._catalog = catalog
        self._admission = admission
        self._tokenizer_pool = TokenizerPool()
        self._prompter = Prompter(Renderer())
        self._compiler = Compiler()

    @asynccontextmanager
    async def run(
        self, requests: Sequence[Request], record: RequestContext
    ) -> AsyncIterator[list[Generation]]:
        """Start all of the requests or none. Leaving the block, in any way, frees all that they hold.

        They name the same adapter, and all get the same version of it.
        """
        for request in requests:
            self._check_parameters(request)
        with self._admit(record, len(requests)), ExitStack() as running:
            name = requests[0].adapter
            adapter = await self._fetch(name, record, running)
            _refuse_classifier(adapter)
            tokenizer, generations = self._tokenizer_of(adapter), record.generations
            # The answers to one prompt share its tokens, its grammar and its logprobs.
            by_prompt = groupby(requests, lambda one: replace(one, sampling=replace(one.sampling, seed=0)))
            groups = [list(group) for _, group in by_prompt]
            jobs = [
                await self._jobs(group, adapter, record, running) async for group in yield_to_loop(groups)
            ]
            for group, its_jobs in zip(groups, jobs, strict=True):
                scorer = None
                for request, job in zip(group, its_jobs, strict=True):
                    stream = self._engine.submit(job)
                    running.callback(stream.close)
                    if name is not None and adapter is not None:
                        self._catalog.count_request(name, adapter)
                    generations.append(
                        Generation(request, job, stream, adapter, tokenizer, record.admitted_at, scorer)
                    )
                    if job.prompt_logprobs:
                        scorer = generations[-1]
            try:
                yield generations
            except (AdapterError, GenerationError):
                if adapter is not None:
                    self._adapters.failed(adapter)
                raise

    async def pool(self, request: PoolRequest, record: RequestContext) -> PoolingOutput:
        self._check_truncate(request.truncate)
        with self._admit(record, len(request.prompts)), ExitStack() as held:
            adapter = await self._fetch(request.adapter, record, held)
            if request.pooling == "classify":
                _require_classifier(adapter)
            blank = Job(
                (), 1, adapter=None if adapter is None else adapter.ref, tenant=record.caller.tenant_name
            )
            jobs = [
                replace(blank, prompt=tuple(await self._prompt_ids(prompt, request.truncate, adapter)))
                async for prompt in yield_to_loop(request.prompts)
            ]
            if request.adapter is not None and adapter is not None:
                self._catalog.count_request(request.adapter, adapter)
            try:
                vectors = await gather([self._engine.pool(job, request.pooling) for job in jobs])
            except (AdapterError, GenerationError) as error:
                if adapter is not None:
                    self._adapters.failed(adapter)
                    if isinstance(error, AdapterError):
                        raise adapter.blame(error) from error
                raise
        record.pooled_tokens = sum(len(job.prompt) for job in jobs)
        return PoolingOutput(vectors, record.pooled_tokens, adapter)

    @asynccontextmanager
    async def tokenize(
        self, request: Request, record: RequestContext, add_special_tokens: bool | None = None
    ) -> AsyncIterator[Tokenized]:
        """The prompt as `run` would see it, but of any length."""
        self._check_truncate(request.truncate)
        assert not isinstance(request.prompt, tuple)
        with self._admit(record, 1), ExitStack() as held:
            adapter = await self._fetch(request.adapter, record, held)
            tokenizer, text = self._tokenizer_of(adapter), request.prompt
            add_special_tokens = isinstance(text, str) if add_special_tokens is None else add_special_tokens
            if isinstance(text, Chat):
                text = await self._prompter.render(tokenizer, text)
            yield Tokenized(
                text, await self._tokenizer_pool.spans(tokenizer, text, add_special_tokens, request.truncate)
            )

    async def call_syntax(self, tokenizer: Tokenizer) -> CallSyntax:
        """What the answers of requests with this tokenizer and `callable_tools` are held to."""
        return await self._prompter.syntax(tokenizer)

    def _admit(self, record: RequestContext, count: int) -> AbstractContextManager[None]:
        record.admitted_at = time.perf_counter()
        return self._admission.prompts(record.caller, count)

    async def _fetch(
        self, name: AdapterName | BlendName | None, record: RequestContext, held: ExitStack
    ) -> Adapter | None:
        """The only way from a request to an adapter."""
        if name is None:
            return None
        record.adapter_id = (
            name.id if isinstance(name, AdapterName) else ",".join(one.id for one in name.members)
        )
        record.adapter = await self._catalog.fetch(name, record.caller, held)
        return record.adapter

    def _check_parameters(self, request: Request) -> None:
        config = self._config
        if len(request.stop) > config.max_stop_sequences:
            raise InvalidRequestError(
                f"`stop` may hold at most {config.max_stop_sequences} strings (--max-stop-sequences), "
                f"and has {len(request.stop)}"
            )
        if request.sampling.top_n > config.max_top_n_tokens:
            raise InvalidRequestError(
                f"at most {config.max_top_n_tokens} top tokens can be reported (`top_n_tokens`, "
                f"`return_k_alternatives`, `logprobs`, `top_logprobs`), "
                f"and {request.sampling.top_n} were asked for; ask for fewer, or raise --max-top-n-tokens"
            )
        self._check_truncate(request.truncate)
        if request.grammar is not None or request.callable_tools is not None:
            if not config.grammars:
                raise InvalidRequestError(
                    "the server runs with --disable-grammar-support; ask for no format and offer no tools"
                )
            if request.ignore_eos:
                raise InvalidRequestError(
                    "`ignore_eos` can't go with a format or tools, whose answers have an end; leave it out"
                )

    def _check_truncate(self, truncate: int | None) -> None:
        if truncate is not None and truncate > (limit := self._config.max_input_tokens):
            raise InvalidRequestError(
                f"`truncate` may be at most {limit} (--max-input-tokens), and is {truncate}"
            )

    async def _jobs(
        self, alike: Sequence[Request], adapter: Adapter | None, record: RequestContext, held: ExitStack
    ) -> list[Job]:
        """For requests that differ only in their seeds. Only the first scores the prompt."""
        shared = await self._prepare(alike[0], adapter, record)
        tokenizer, vocab_size = self._tokenizer_of(adapter), self._vocab_size_of(adapter)
        grammar = await self._grammar_of(alike[0], tokenizer)
        jobs: list[Job] = []
        for request in alike:
            sampling = replace(shared.sampling, seed=request.sampling.seed)
            job = replace(shared, sampling=sampling, prompt_logprobs=shared.prompt_logprobs and not jobs)
            if grammar is not None:
                opens_text = isinstance(request.prompt, Chat) or not any(map(tokenizer.bytes_of, job.prompt))
                constraint = await self._compiler.constrain(
                    grammar, tokenizer, vocab_size, job.end_ids, opens_text, held
                )
                job = replace(job, constraint=constraint)
            jobs.append(job)
        return jobs

    async def _grammar_of(self, request: Request, tokenizer: Tokenizer) -> Grammar | None:
        if (tools := request.callable_tools) is None:
            return request.grammar
        return calls_grammar(tools, await self.call_syntax(tokenizer))

    async def _prepare(self, request: Request, adapter: Adapter | None, record: RequestContext) -> Job:
        tokenizer, info = self._tokenizer_of(adapter), self._engine.info
        vocab_size = self._vocab_size_of(adapter)
        if (biased := max(request.sampling.logit_bias, default=(0, 0))[0]) >= vocab_size:
            raise InvalidRequestError(
                f"`logit_bias` has the token id {biased}, but the model's ids are 0 to {vocab_size - 1}"
            )
        prompt = await self._prompt_ids(request.prompt, request.truncate, adapter)
        return Job(
            prompt=tuple(prompt),
            max_new_tokens=self._new_tokens(len(prompt), request.max_new_tokens),
            end_ids=frozenset() if request.ignore_eos else tokenizer.end_ids | info.end_ids,
            sampling=replace(request.sampling, top_k=min(request.sampling.top_k, vocab_size)),
            adapter=None if adapter is None else adapter.ref,
            prompt_logprobs=request.prompt_logprobs,
            tenant=record.caller.tenant_name,
        )

    def _tokenizer_of(self, adapter: Adapter | None) -> Tokenizer:
        return self._tokenizer if adapter is None else adapter.tokenizer

    def _vocab_size_of(self, adapter: Adapter | None) -> int:
        return self._engine.info.vocab_size if adapter is None else adapter.traits.vocab_size

    async def _prompt_ids(
        self, prompt: str | tuple[int, ...] | Chat, truncate: int | None, adapter: Adapter | None
    ) -> Sequence[int]:
        ids = await self._tokenize(prompt, self._tokenizer_of(adapter), truncate)
        self._check_prompt(ids, self._vocab_size_of(adapter))
        return ids

    async def _tokenize(
        self, prompt: str | tuple[int, ...] | Chat, tokenizer: Tokenizer, truncate: int | None
    ) -> Sequence[int]:
        if isinstance(prompt, tuple):
            return prompt[-(truncate or 0) :]
        add_special_tokens = isinstance(prompt, str)
        if isinstance(prompt, Chat):
            prompt = await self._prompter.render(tokenizer, prompt)
        limit = self._config.max_input_tokens if truncate is None else None
        return await self._tokenizer_pool.encode(tokenizer, prompt, add_special_tokens, limit, truncate)

    def _check_prompt(self, prompt: Sequence[int], vocab_size: int) -> None:
        if not prompt:
            raise InvalidRequestError("the prompt has no tokens; send some text")
        if len(prompt) > self._config.max_input_tokens:
            raise ContextOverflowError(
                f"the prompt may have at most {self._config.max_input_tokens} tokens, "
                f"and has {len(prompt)}; shorten it (the limit is --max-input-tokens)",
                self._config.max_total_tokens,
            )
        for token_id in (min(prompt), max(prompt)):
            if not 0 <= token_id < vocab_size:
                raise InvalidRequestError(
                    f"the prompt has the token id {token_id}, but the model's ids are 0 to {vocab_size - 1}"
                )

    def _new_tokens(self, prompt_length: int, wanted: int | None) -> int:
        limit = self._config.max_total_tokens
        room = limit - prompt_length
        count = max(room, 1) if wanted is None else wanted
        if count > room:
            raise ContextOverflowError(
                f"prompt and answer may have at most {limit} tokens together, and {prompt_length} + {count} "
                "is more; shorten the prompt or ask for fewer new tokens (the limit is --max-total-tokens)",
                limit,
            )
        return count


def _refuse_classifier(adapter: Adapter | None) -> None:
    if adapter is not None and adapter.traits.labels:
        raise InvalidRequestError(
            f"the adapter {adapter.id!r} is a classifier, and generates nothing; post to /classify with it"
        )


def _require_classifier(adapter: Adapter | None) -> None:
    if adapter is None or not adapter.traits.labels:
        subject = "the base model" if adapter is None else f"the adapter {adapter.id!r}"
        raise InvalidRequestError(
            f"{subject} has no classification head; "
            'name an adapter that was trained as SEQ_CLS, with "parameters": {"adapter_id": ...}'
        )
