"""LoRAX's and TGI's generate routes, and SageMaker's /invocations."""

from functools import partial

from lorikeet_router.api.http.examples import CITY, PROMPT
from lorikeet_router.api.http.exchange import Exchange
from lorikeet_router.api.http.headers import cost_headers, model_headers
from lorikeet_router.api.http.route import GENERATION_FAILURES, Route
from lorikeet_router.api.openai import chat, completions
from lorikeet_router.api.openai.replies import ChatChunk, ChatCompletion, Completion
from lorikeet_router.api.tgi.body import GenerateBody
from lorikeet_router.api.tgi.replies import EventWriter, Result, StreamEvent, result
from lorikeet_router.errors import InvalidRequestError
from lorikeet_router.pipeline.generation import collect


async def generate(exchange: Exchange) -> None:
    body = GenerateBody.parse(exchange.body)
    if body.stream:
        raise InvalidRequestError("`stream` would be ignored here; post to /generate_stream or to /")
    await exchange.reply.json(await _result(exchange, body, body.text_prefix()))


async def generate_stream(exchange: Exchange) -> None:
    body = GenerateBody.parse(exchange.body)
    await _stream(exchange, body, body.text_prefix())


async def root(exchange: Exchange) -> None:
    body = GenerateBody.parse(exchange.body)
    prefix = body.text_prefix(by_default=exchange.runtime.config.generation.return_full_text)
    if body.stream:
        await _stream(exchange, body, prefix)
    else:
        await exchange.reply.json([await _result(exchange, body, prefix)])


async def invocations(exchange: Exchange) -> None:
    """SageMaker knows this one address, so the body tells which route is meant."""
    by_field = {"inputs": root, "messages": chat.complete, "prompt": completions.complete}
    await next((by_field[name] for name in by_field if exchange.body.get(name)), root)(exchange)


async def _result(exchange: Exchange, body: GenerateBody, prefix: str) -> Result:
    runtime, reply = exchange.runtime, exchange.reply
    request = body.whole_request(runtime.config)
    async with runtime.pipeline.run(request, exchange.context) as generations:
        reply.headers.update(model_headers(runtime, generations[0].adapter, len(body.inputs)))
        (samples,) = await collect(request, generations)
    reply.headers.update(cost_headers(samples[0].generation))
    return result(samples, body.parameters, prefix)


async def _stream(exchange: Exchange, body: GenerateBody, prefix: str) -> None:
    runtime, reply = exchange.runtime, exchange.reply
    request = body.streamed_request(runtime.config)
    async with runtime.pipeline.run(request, exchange.context) as (generation,), reply.kept_alive():
        reply.headers.update(model_headers(runtime, generation.adapter, len(body.inputs)))
        writer = EventWriter(generation, body.parameters, prefix)
        async for token in generation:
            reply.add_event(writer.write(token))
            if not generation.has_more:
                await reply.flush()
    await reply.end_stream()


def _example(**parameters: object) -> dict[str, object]:
    return {"inputs": PROMPT, "parameters": {**parameters, "max_new_tokens": 16}}


_BLEND = {"ids": ["pirate", "json"], "weights": [0.8, 0.6], "merge_strategy": "cat"}
_STREAMED = {
    "The base model": _example(),
    "An adapter": _example(adapter_id="pirate"),
    "A blend of adapters": _example(merged_adapters=_BLEND),
    "Sampling, with the likeliest tokens": _example(temperature=0.7, top_n_tokens=2, return_k_alternatives=2),
    "A JSON schema": _example(grammar={"type": "json", "value": CITY}),
}
_WHOLE = _STREAMED | {
    "The prompt's logprobs": _example(decoder_input_details=True),
    "The better of two": _example(do_sample=True, best_of=2, details=True),
}
_EITHER = {"One result": _example(), "A stream": _example(details=True) | {"stream": True}}
_OPENAI = {"A chat": chat.EXAMPLES["The base model"], "A completion": completions.EXAMPLES["The base model"]}
_RESULT = {"generated_text": " blue."}
_route = partial(Route, body=GenerateBody, failures=GENERATION_FAILURES)
ROUTES = [
    _route(
        "/generate", generate, "Generate one result", reply=Result, examples=_WHOLE, reply_example=_RESULT
    ),
    _route("/generate_stream", generate_stream, "Stream tokens", event=StreamEvent, examples=_STREAMED),
    _route(
        "/",
        root,
        "Generate a list of one result, or a stream",
        reply=list[Result],
        event=StreamEvent,
        examples=_EITHER,
        reply_example=[_RESULT],
    ),
    _route(
        "/invocations",
        invocations,
        "For SageMaker: as /, chat or completions, by the body",
        body=GenerateBody | chat.ChatBody | completions.CompletionsBody,
        reply=list[Result] | ChatCompletion | Completion,
        event=StreamEvent | ChatChunk | Completion,
        examples=_EITHER | _OPENAI,
    ),
]
