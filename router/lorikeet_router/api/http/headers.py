"""The response headers of LoRAX and TGI."""

from lorikeet_router.adapters.store import Adapter
from lorikeet_router.api.http.exchange import Headers
from lorikeet_router.pipeline.generation import Generation
from lorikeet_router.pipeline.pipeline import PoolingOutput


def model_headers(model_id: str, generation: Generation) -> Headers:
    """What answered. Known before the first token, so streams have these too."""
    return _answered_by(model_id, generation.adapter)


def pooling_headers(model_id: str, pooled: PoolingOutput) -> Headers:
    counts = dict.fromkeys(("x-prompt-tokens", "x-total-tokens"), pooled.prompt_tokens)
    return {**_answered_by(model_id, pooled.adapter), **counts}


def _answered_by(model_id: str, adapter: Adapter | None) -> Headers:
    if adapter is None:
        return {"x-model-id": model_id}
    return {
        "x-model-id": model_id,
        "x-adapter-id": adapter.id,
        "x-adapter-source": adapter.source,
        "x-adapter-version": adapter.ref.version,
    }


def compute_headers(device: str, characters: int) -> Headers:
    kind = "cpu" if device == "cpu" else "gpu"
    return {"x-compute-type": f"{kind}+optimized", "x-compute-characters": characters}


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
