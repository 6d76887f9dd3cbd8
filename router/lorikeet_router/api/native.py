"""LoRAX's and TGI's generate routes. Replies hold the fields of both, so that either's client reads them."""

from typing import Any

from lorikeet_router.api.exchange import Reply
from lorikeet_router.api.headers import compute_headers, cost_headers, model_headers
from lorikeet_router.api.native_body import GenerateBody, Parameters
from lorikeet_router.config import RouterConfig
from lorikeet_router.errors import InvalidRequestError
from lorikeet_router.generation import Generation
from lorikeet_router.pipeline import Pipeline
from lorikeet_router.request import Request, Token
from lorikeet_router.text.tokenizer import Tokenizer

Json = dict[str, object]


class NativeRoutes:
    def __init__(self, config: RouterConfig, device: str, pipeline: Pipeline) -> None:
        self._config = config
        self._device = device
        self._pipeline = pipeline

    async def generate(self, raw: dict[str, Any], reply: Reply) -> None:
        body = GenerateBody.parse(raw)
        if body.stream:
            raise InvalidRequestError("`stream` would be ignored here; post to /generate_stream or to /")
        await reply.json(await self._result(body, reply))

    async def generate_stream(self, raw: dict[str, Any], reply: Reply) -> None:
        await self._stream(GenerateBody.parse(raw), reply)

    async def root(self, raw: dict[str, Any], reply: Reply) -> None:
        body = GenerateBody.parse(raw)
        if body.stream:
            await self._stream(body, reply)
        else:
            await reply.json([await self._result(body, reply)])

    async def _result(self, body: GenerateBody, reply: Reply) -> Json:
        request, parameters = body.request(self._config.default_adapter), body.parameters
        async with self._pipeline.run([request]) as (generation,):
            self._announce(body, generation, reply)
            tokens = [token async for token in generation]
        reply.headers.update(cost_headers(generation))
        result: Json = {"generated_text": _generated_text(body, [token.text for token in tokens])}
        if parameters.wants_details:
            result["details"] = details = _summary(request, generation) | {
                "skipped_tokens": 0,
                "prefill": [],
                "tokens": [_token(generation.tokenizer, token, parameters) for token in tokens],
            }
            if parameters.top_n_tokens:
                details["top_tokens"] = [
                    _top(generation.tokenizer, token, parameters.top_n_tokens) for token in tokens
                ]
        return result

    async def _stream(self, body: GenerateBody, reply: Reply) -> None:
        request, parameters = body.request(self._config.default_adapter), body.parameters
        pieces = []
        async with self._pipeline.run([request]) as (generation,), reply.kept_alive():
            self._announce(body, generation, reply)
            async for token in generation:
                pieces.append(token.text)
                event: Json = {
                    "index": generation.generated_tokens,
                    "token": _token(generation.tokenizer, token, parameters),
                    "generated_text": None,
                    "details": None,
                }
                if parameters.top_n_tokens:
                    event["top_tokens"] = _top(generation.tokenizer, token, parameters.top_n_tokens)
                if token.finish is not None:
                    event["generated_text"] = _generated_text(body, pieces)
                    if parameters.wants_details:
                        event["details"] = _summary(request, generation) | {
                            "input_length": len(generation.prompt)
                        }
                reply.add_event(event)
                if not generation.has_more:
                    await reply.flush()
        await reply.end_stream()

    def _announce(self, body: GenerateBody, generation: Generation, reply: Reply) -> None:
        reply.headers.update(model_headers(self._config.model_id, generation))
        reply.headers.update(compute_headers(self._device, len(body.inputs)))


def _token(tokenizer: Tokenizer, token: Token, parameters: Parameters) -> Json:
    shown: Json = {
        "id": token.id,
        "text": tokenizer.label(token.id) if token.special else token.text,
        "logprob": token.logprob,
        "special": token.special,
        "skipped": False,
    }
    if parameters.return_k_alternatives:
        shown["alternative_tokens"] = _top(tokenizer, token, parameters.return_k_alternatives)
    return shown


def _top(tokenizer: Tokenizer, token: Token, count: int) -> list[Json]:
    return [
        {
            "id": token_id,
            "text": tokenizer.label(token_id),
            "logprob": logprob,
            "special": tokenizer.is_special(token_id),
        }
        for token_id, logprob in token.top[:count]
    ]


def _generated_text(body: GenerateBody, pieces: list[str]) -> str:
    # The prompt as it was sent: decoding its tokens doesn't always give it back.
    return (body.inputs if body.parameters.return_full_text else "") + "".join(pieces)


def _summary(request: Request, generation: Generation) -> Json:
    return {
        "finish_reason": generation.finish,
        "prompt_tokens": len(generation.prompt),
        "generated_tokens": generation.generated_tokens,
        "seed": request.sampling.seed if request.sampling.temperature > 0 else None,
    }
