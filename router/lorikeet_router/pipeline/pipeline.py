"""Runs a request: admits it, fetches its adapter, tokenises its prompt, checks limits and submits jobs."""

import hashlib
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from typing import NamedTuple

from lorikeet_router.adapters.adapter import ResolvedAdapter
from lorikeet_router.adapters.ids import AdapterName, BlendName
from lorikeet_router.adapters.registry import AdapterRegistry
from lorikeet_router.config import RuntimeConfig
from lorikeet_router.engine.interface import Job, SamplingParams, TokenEngine
from lorikeet_router.errors import AdapterError, ContextOverflowError, GenerationError, InvalidRequestError
from lorikeet_router.pipeline.context import RequestContext
from lorikeet_router.pipeline.defaults import SamplingDefaults
from lorikeet_router.pipeline.generation import Generation, Output, ToolCallParser, collect
from lorikeet_router.pipeline.request import (
    Chat,
    PoolRequest,
    Prompt,
    Request,
    Tokenized,
    callable_tools,
    starts_own_text,
)
from lorikeet_router.pipeline.sampling import check_ids, sampling_params
from lorikeet_router.structured.grammars.compiler import Compiler
from lorikeet_router.structured.reasoning import Reader
from lorikeet_router.structured.replies import reply_format
from lorikeet_router.structured.tools.prompt import Prompter
from lorikeet_router.text.detokenizer import Detokenizer
from lorikeet_router.text.renderer import Renderer
from lorikeet_router.text.tokenizer import Tokenizer
from lorikeet_router.text.tokenizer_pool import TokenizerPool
from lorikeet_router.utils.concurrency import gather, yield_to_loop


class PoolingRequestOutput(NamedTuple):
    vectors: list[list[float]]  # as the engine gives them
    prompt_tokens: int  # of all prompts together
    adapter: ResolvedAdapter | None

    @property
    def labels(self) -> tuple[str, ...]:
        return () if self.adapter is None else self.adapter.traits.labels


class _Sample(NamedTuple):
    job: Job
    parser: ToolCallParser | None
    thoughts: Reader | None


class Pipeline:
    """Turns requests from any dialect into engine jobs for one model, and returns their outputs."""

    def __init__(
        self,
        config: RuntimeConfig,
        engine: TokenEngine,
        tokenizer: Tokenizer,
        registry: AdapterRegistry,
    ) -> None:
        self._config = config
        self._engine = engine
        self._tokenizer = tokenizer
        self._registry = registry
        self._tokenizer_pool = TokenizerPool()
        self._renderer = Renderer()
        self._prompter = Prompter(self._renderer)
        self._compiler = Compiler()
        self.defaults = SamplingDefaults(config.generation, tokenizer.origin.folder)

    def close(self) -> None:
        """End the helper processes, which would otherwise last until the pipeline is garbage-collected."""
        self._renderer.close()
        self._compiler.close()

    async def generate(self, request: Request, context: RequestContext) -> list[list[Output]]:
        """Run a request to its end, and return each prompt's samples. The first `n` are its outputs."""
        async with self.run(request, context) as generations:
            return await collect(request, generations)

    @asynccontextmanager
    async def run(self, request: Request, context: RequestContext) -> AsyncIterator[list[Generation]]:
        """Start all of a request's sequences or none: `samples` for the first prompt, then for the next.

        Leaving the block, in any way, aborts them and frees all that they hold.
        """
        self._check_parameters(request)
        with context.admit(len(request.prompts) * request.samples), ExitStack() as running:
            name = request.adapter
            adapter = await self._fetch(name, context, running)
            _refuse_classifier(adapter)
            request = await self.defaults.fill_in(request, adapter)
            tokenizer, generations = self._tokenizer_of(adapter), context.generations
            sampling = await sampling_params(
                request,
                tokenizer,
                self._vocab_size_of(adapter),
                self._eos_token_ids_of(adapter),
                self._config.generation.logprobs_mode,
            )
            prepared = [
                await self._prepare(request, sampling, prompt, adapter, context, running)
                async for prompt in yield_to_loop(request.prompts)
            ]
            for prompt, samples in zip(request.prompts, prepared, strict=True):
                scorer = None
                for job, parser, thoughts in samples:
                    stream = self._engine.submit(job)
                    running.callback(stream.close)
                    if name is not None and adapter is not None:
                        self._registry.count_request(name, adapter)
                    generations.append(
                        Generation(
                            request,
                            prompt,
                            job,
                            stream,
                            adapter,
                            tokenizer,
                            context.admitted_at,
                            scorer,
                            parser,
                            thoughts,
                        )
                    )
                    if job.prompt_logprobs:
                        scorer = generations[-1]
            try:
                yield generations
            except (AdapterError, GenerationError):
                if adapter is not None:
                    self._registry.invalidate(adapter)
                raise

    async def pool(self, request: PoolRequest, context: RequestContext) -> PoolingRequestOutput:
        self._check_truncate(request.truncate)
        with context.admit(len(request.prompts)), ExitStack() as held:
            adapter = await self._fetch(request.adapter, context, held)
            if request.pooling == "classify":
                _require_classifier(adapter)
            blank = Job(
                (), 1, adapter=None if adapter is None else adapter.ref, tenant=context.caller.tenant_name
            )
            jobs = [
                replace(
                    blank,
                    prompt=tuple(
                        await self._prompt_ids(prompt, request.truncate, adapter, request.add_special_tokens)
                    ),
                )
                async for prompt in yield_to_loop(request.prompts)
            ]
            if request.adapter is not None and adapter is not None:
                self._registry.count_request(request.adapter, adapter)
            try:
                vectors = await gather([self._engine.pool(job, request.pooling) for job in jobs])
            except (AdapterError, GenerationError) as error:
                if adapter is not None:
                    self._registry.invalidate(adapter)
                    if isinstance(error, AdapterError):
                        raise adapter.explain(error) from error
                raise
        context.pooled_tokens = sum(len(job.prompt) for job in jobs)
        return PoolingRequestOutput(vectors, context.pooled_tokens, adapter)

    @asynccontextmanager
    async def tokenize(self, request: Request, context: RequestContext) -> AsyncIterator[Tokenized]:
        """Tokenise a request's only prompt as `run` would, but with no limit on its length."""
        self._check_truncate(request.truncate)
        (text,) = request.prompts
        assert not isinstance(text, tuple)
        with context.admit(1), ExitStack() as held:
            adapter = await self._fetch(request.adapter, context, held)
            tokenizer = self._tokenizer_of(adapter)
            add_special_tokens = _adds_special_tokens(request, text)
            if isinstance(text, Chat):
                text = await self._prompter.render(tokenizer, text)
            yield Tokenized(
                text,
                await self._tokenizer_pool.spans(tokenizer, text, add_special_tokens, request.truncate),
                tokenizer,
            )

    async def detokenize(
        self, ids: Sequence[int], name: AdapterName | BlendName | None, context: RequestContext
    ) -> str:
        """Decode token ids with the adapter's tokenizer, and spell out the special ones."""
        with context.admit(1), ExitStack() as held:
            adapter = await self._fetch(name, context, held)
            check_ids("tokens", ids, self._vocab_size_of(adapter))
            detokenizer = Detokenizer(self._tokenizer_of(adapter), (), skip_special_tokens=False)
            return "".join([detokenizer.add(each) async for each in yield_to_loop(ids)]) + detokenizer.flush()

    async def _fetch(
        self, name: AdapterName | BlendName | None, context: RequestContext, held: ExitStack
    ) -> ResolvedAdapter | None:
        """Fetch the adapter with the caller's authority. Every request gets its adapter here."""
        if name is None:
            return None
        context.adapter_id = (
            name.id if isinstance(name, AdapterName) else ",".join(one.id for one in name.members)
        )
        context.adapter = await self._registry.fetch(name, context.caller, held)
        return context.adapter

    def _check_parameters(self, request: Request) -> None:
        config = self._config.limits
        if request.best_of > max(request.n, config.max_best_of):
            raise InvalidRequestError(
                f"`best_of` may be at most {config.max_best_of} (--max-best-of), and is {request.best_of}"
            )
        if len(request.stop) > config.max_stop_sequences:
            raise InvalidRequestError(
                f"`stop` may hold at most {config.max_stop_sequences} strings (--max-stop-sequences), "
                f"and has {len(request.stop)}"
            )
        if (top_n := max(request.sampling.top_n, request.prompt_top_n)) > config.max_top_n_tokens:
            raise InvalidRequestError(
                f"at most {config.max_top_n_tokens} top tokens can be reported (`top_n_tokens`, "
                f"`return_k_alternatives`, `logprobs`, `top_logprobs`, `prompt_logprobs`), "
                f"and {top_n} were asked for; ask for fewer, or raise --max-top-n-tokens"
            )
        self._check_truncate(request.truncate)
        if request.grammar is not None or any(map(callable_tools, request.prompts)):
            if self._config.generation.disable_grammar_support:
                raise InvalidRequestError(
                    "the server runs with --disable-grammar-support; ask for no format and offer no tools"
                )
            if request.ignore_eos:
                raise InvalidRequestError(
                    "`ignore_eos` can't go with a format or tools, whose answers have an end; leave it out"
                )

    def _check_truncate(self, truncate: int | None) -> None:
        if truncate is not None and truncate > (limit := self._config.limits.max_input_tokens):
            raise InvalidRequestError(
                f"`truncate` may be at most {limit} (--max-input-tokens), and is {truncate}"
            )

    async def _prepare(
        self,
        request: Request,
        sampling: SamplingParams,
        prompt: Prompt,
        adapter: ResolvedAdapter | None,
        context: RequestContext,
        held: ExitStack,
    ) -> list[_Sample]:
        """Make the jobs of one prompt's samples. They share its tokens, and only the first scores it."""
        tokenizer, vocab_size = self._tokenizer_of(adapter), self._vocab_size_of(adapter)
        eos_token_ids = frozenset() if request.ignore_eos else self._eos_token_ids_of(adapter)
        rendered = await self._prompter.render(tokenizer, prompt) if isinstance(prompt, Chat) else prompt
        ids = tuple(
            await self._prompt_ids(rendered, request.truncate, adapter, _adds_special_tokens(request, prompt))
        )
        shares_prompt = request.samples > 1 and not self._config.model.uses_transformers
        shared = Job(
            prompt=ids,
            max_new_tokens=self._new_tokens(len(ids), request),
            stop_token_ids=eos_token_ids | request.stop_token_ids,
            adapter=None if adapter is None else adapter.ref,
            tenant=context.caller.tenant_name,
            cache_salt=request.cache_salt,
            sample_group=secrets.token_hex(16) if shares_prompt else "",
            priority=request.priority,
        )
        if sampling.min_tokens > shared.max_new_tokens:
            raise InvalidRequestError(
                f"`min_tokens` is {sampling.min_tokens}, but the answer may have at most "
                f"{shared.max_new_tokens} tokens; lower it, or allow a longer answer"
            )
        tools = callable_tools(prompt)
        syntax = None if tools is None else await self._prompter.syntax(tokenizer)
        reply = reply_format(prompt, rendered, tokenizer, self._config.generation.reasoning_parser)
        grammar = reply.grammar(request.grammar, tools, syntax)
        samples: list[_Sample] = []
        for number in range(request.samples):
            seeded = replace(sampling, seed=_seed_of_sample(request.seed, number))
            job = replace(shared, sampling=seeded, prompt_logprobs=request.prompt_logprobs and number == 0)
            if grammar is not None:
                opens_text = starts_own_text(prompt) or not any(map(tokenizer.bytes_of, ids))
                constraint = await self._compiler.constrain(
                    grammar, tokenizer, vocab_size, eos_token_ids, opens_text, held
                )
                job = replace(job, constraint=constraint)
            parser = ToolCallParser(tools, syntax, tokenizer, request) if tools and syntax else None
            thoughts = reply.reader(job)
            samples.append(
                _Sample(replace(job, constraint=reply.constraint(job, vocab_size)), parser, thoughts)
            )
        return samples

    def _tokenizer_of(self, adapter: ResolvedAdapter | None) -> Tokenizer:
        return self._tokenizer if adapter is None else adapter.tokenizer

    def _eos_token_ids_of(self, adapter: ResolvedAdapter | None) -> frozenset[int]:
        return self._tokenizer_of(adapter).eos_token_ids | self._engine.info.eos_token_ids

    def _vocab_size_of(self, adapter: ResolvedAdapter | None) -> int:
        return self._engine.info.vocab_size if adapter is None else adapter.traits.vocab_size

    async def _prompt_ids(
        self,
        prompt: str | tuple[int, ...],
        truncate: int | None,
        adapter: ResolvedAdapter | None,
        add_special_tokens: bool,
    ) -> Sequence[int]:
        ids: Sequence[int]
        if isinstance(prompt, tuple):
            ids = prompt[-(truncate or 0) :]
        else:
            tokenizer = self._tokenizer_of(adapter)
            limit = self._config.limits.max_input_tokens if truncate is None else None
            ids = await self._tokenizer_pool.encode(tokenizer, prompt, add_special_tokens, limit, truncate)
        self._check_prompt(ids, self._vocab_size_of(adapter))
        return ids

    def _check_prompt(self, prompt: Sequence[int], vocab_size: int) -> None:
        if not prompt:
            raise InvalidRequestError("the prompt has no tokens; send some text")
        if len(prompt) > self._config.limits.max_input_tokens:
            raise ContextOverflowError(
                f"the prompt may have at most {self._config.limits.max_input_tokens} tokens, "
                f"and has {len(prompt)}; shorten it (the limit is --max-input-tokens)",
                self._config.limits.max_total_tokens,
            )
        for token_id in (min(prompt), max(prompt)):
            if not 0 <= token_id < vocab_size:
                raise InvalidRequestError(
                    f"the prompt has the token id {token_id}, but the model's ids are 0 to {vocab_size - 1}"
                )

    def _new_tokens(self, prompt_length: int, request: Request) -> int:
        limit = self._config.limits.max_total_tokens
        room = limit - prompt_length
        count = request.max_new_tokens
        if count is None or (request.may_fill_context and count > room):
            count = max(room, 1)
        if count > room:
            raise ContextOverflowError(
                f"prompt and answer may have at most {limit} tokens together, and {prompt_length} + {count} "
                "is more; shorten the prompt or ask for fewer new tokens (the limit is --max-total-tokens)",
                limit,
            )
        return count


def _adds_special_tokens(request: Request, prompt: Prompt) -> bool:
    """Whether to add BOS and the like. By default a chat gets none, since its template writes them."""
    return isinstance(prompt, str) if request.add_special_tokens is None else request.add_special_tokens


def _seed_of_sample(seed: int | None, number: int) -> int:
    """Derive a sample's seed. The first sample keeps the request's, so it equals the answer with `n` = 1."""
    if seed is None:
        return secrets.randbits(53)  # a JavaScript client that sends it back would round more bits
    if number == 0:
        return seed
    # Counting up instead would make the seeds 1 and 2 share answers.
    return int.from_bytes(hashlib.blake2b(b"%d %d" % (seed, number), digest_size=8).digest())


def _refuse_classifier(adapter: ResolvedAdapter | None) -> None:
    if adapter is not None and adapter.traits.labels:
        raise InvalidRequestError(
            f"the adapter {adapter.id!r} is a classifier, and generates nothing; post to /classify with it"
        )


def _require_classifier(adapter: ResolvedAdapter | None) -> None:
    if adapter is None or not adapter.traits.labels:
        subject = "the base model" if adapter is None else f"the adapter {adapter.id!r}"
        raise InvalidRequestError(
            f"{subject} has no classification head; "
            'name an adapter that was trained as SEQ_CLS, with "parameters": {"adapter_id": ...}'
        )
