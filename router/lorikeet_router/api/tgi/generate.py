"""LoRAX's and TGI's generate routes. The gRPC service answers through them too."""

from statistics import fmean
from typing import Any, NamedTuple

from lorikeet_router.api.http.exchange import Answer
from lorikeet_router.api.http.headers import compute_headers, cost_headers, model_headers
from lorikeet_router.api.tgi.body import GenerateBody, Parameters
from lorikeet_router.api.tgi.replies import (
    Details,
    PrefillToken,
    Result,
    StreamEvent,
    TokenDetails,
    ending,
    generated_token,
    prefill_tokens,
    top_tokens,
)
from lorikeet_router.config import RouterConfig
from lorikeet_router.errors import InvalidRequestError
from lorikeet_router.pipeline.generation import Generation
from lorikeet_router.pipeline.pipeline import Pipeline
from lorikeet_router.pipeline.request import Token
from lorikeet_router.utils.concurrency import gather


class _Finished(NamedTuple):
    generation: Generation
    tokens: list[Token]

    @property
    def text(self) -> str:
        return "".join([token.text for token in self.tokens])

    @property
    def mean_logprob(self) -> float:
        return fmean([token.logprob for token in self.tokens])


class NativeRoutes:
    def __init__(self, config: RouterConfig, device: str, pipeline: Pipeline) -> None:
        self._config = config
        self._device = device
        self._pipeline = pipeline

    async def generate(self, raw: dict[str, Any], reply: Answer) -> None:
        body = GenerateBody.parse(raw)
        if body.stream:
            raise InvalidRequestError("`stream` would be ignored here; post to /generate_stream or to /")
        await reply.json(await self._result(body, _opening(body), reply))

    async def generate_stream(self, raw: dict[str, Any], reply: Answer) -> None:
        body = GenerateBody.parse(raw)
        await self._stream(body, _opening(body), reply)

    async def root(self, raw: dict[str, Any], reply: Answer) -> None:
        body = GenerateBody.parse(raw)
        opening = _opening(body, by_default=self._config.return_full_text)
        if body.stream:
            await self._stream(body, opening, reply)
        else:
            await reply.json([await self._result(body, opening, reply)])

    async def _result(self, body: GenerateBody, opening: str, reply: Answer) -> Result:
        async def finish(generation: Generation) -> _Finished:
            return _Finished(generation, [token async for token in generation])

        parameters = body.parameters
        async with self._pipeline.run(body.candidates(self._config), reply.record) as generations:
            self._announce(body, generations[0], reply)
            finished = await gather([finish(generation) for generation in generations])
        best, *losers = sorted(finished, key=lambda one: -one.mean_logprob)
        reply.headers.update(cost_headers(best.generation))
        if not parameters.wants_details:
            return {"generated_text": opening + best.text}
        prefill = prefill_tokens(generations[0]) if parameters.decoder_input_details else []
        details: Details = {  # mypy misses that a key is optional
            **_token_details(best, prefill, parameters),  # type: ignore[typeddict-item]
            "prompt_tokens": len(best.generation.prompt),
            "skipped_tokens": 0,
        }
        if losers:
            details["best_of_sequences"] = [
                {"generated_text": opening + loser.text, **_token_details(loser, prefill, parameters)}
                for loser in losers
            ]
        return {"generated_text": opening + best.text, "details": details}

    async def _stream(self, body: GenerateBody, opening: str, reply: Answer) -> None:
        request, parameters = body.streamed_request(self._config), body.parameters
        pieces = [opening]
        async with self._pipeline.run([request], reply.record) as (generation,), reply.kept_alive():
            self._announce(body, generation, reply)
            async for token in generation:
                pieces.append(token.text)
                event: StreamEvent = {
                    "index": generation.generated_tokens,
                    "token": generated_token(generation.tokenizer, token, parameters.return_k_alternatives),
                    "generated_text": None,
                    "details": None,
                }
                if parameters.top_n_tokens:
                    event["top_tokens"] = top_tokens(generation.tokenizer, token, parameters.top_n_tokens)
                if token.finish is not None:
                    event["generated_text"] = "".join(pieces)
                    if parameters.wants_details:
                        count = len(generation.prompt)
                        event["details"] = {
                            **ending(generation),
                            "prompt_tokens": count,
                            "input_length": count,
                        }
                reply.add_event(event)
                if not generation.has_more:
                    await reply.flush()
        await reply.end_stream()

    def _announce(self, body: GenerateBody, generation: Generation, reply: Answer) -> None:
        reply.headers.update(model_headers(self._config.model_id, generation))
        reply.headers.update(compute_headers(self._device, len(body.inputs)))


def _opening(body: GenerateBody, by_default: bool = False) -> str:
    """What `generated_text` starts with. Decoding the prompt's tokens wouldn't always give it back."""
    wanted = body.parameters.return_full_text
    return body.inputs if (by_default if wanted is None else wanted) else ""


def _token_details(finished: _Finished, prefill: list[PrefillToken], parameters: Parameters) -> TokenDetails:
    tokenizer, tokens = finished.generation.tokenizer, finished.tokens
    details: TokenDetails = {  # mypy misses that a key is optional
        **ending(finished.generation),  # type: ignore[typeddict-item]
        "prefill": prefill,
        "tokens": [generated_token(tokenizer, token, parameters.return_k_alternatives) for token in tokens],
    }
    if parameters.top_n_tokens:
        details["top_tokens"] = [top_tokens(tokenizer, token, parameters.top_n_tokens) for token in tokens]
    return details
