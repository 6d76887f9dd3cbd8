"""The response headers of LoRAX and TGI."""

from lorikeet_router.adapters.adapter import ResolvedAdapter
from lorikeet_router.api.http.reply import Headers
from lorikeet_router.pipeline.generation import Generation
from lorikeet_router.runtime import ModelRuntime


def model_headers(runtime: ModelRuntime, adapter: ResolvedAdapter | None, characters: int) -> Headers:
    """The headers that are known before the first token, so that streams have them too."""
    headers: dict[str, str | int] = {"x-model-id": runtime.config.model.model_id}
    if adapter is not None:
        headers["x-adapter-id"], headers["x-adapter-source"] = adapter.id, adapter.source
        headers["x-adapter-version"] = adapter.ref.version
    kind = "cpu" if runtime.engine.info.device == "cpu" else "gpu"
    return headers | {"x-compute-type": f"{kind}+optimized", "x-compute-characters": characters}


def cost_headers(generation: Generation) -> Headers:
    """What a finished request took. Times are whole milliseconds."""
    timings, prompt, generated = generation.timings, len(generation.prompt), generation.generated_tokens
    seconds = {
        "x-compute-time": timings.total,
        "x-total-time": timings.total,
        "x-validation-time": timings.preparation,
        "x-queue-time": timings.queue,
        "x-inference-time": timings.inference,
        "x-time-per-token": timings.inference / generated,
        "x-time-to-first-token": timings.first_token,
        "x-time-per-output-token": (timings.inference - timings.first_token) / max(generated - 1, 1),
    }
    return {name: round(1000 * value) for name, value in seconds.items()} | {
        "x-prompt-tokens": prompt,
        "x-generated-tokens": generated,
        "x-total-tokens": prompt + generated,
        "x-skipped-tokens": 0,
    }
