"""A base model as Xinference describes it. Its client reads the type and the abilities to choose a handle."""

from lorikeet_router.runtime import ModelRuntime


def description(runtime: ModelRuntime) -> dict[str, object]:
    config, info = runtime.config, runtime.engine.info
    return {
        "model_type": "LLM",
        "model_name": config.model.model_id,
        "model_ability": ["generate", "chat"] if runtime.tokenizer.chat_template else ["generate"],
        "model_family": info.model_type,
        "model_format": "pytorch",
        "quantization": info.quantize or "none",
        "revision": config.model_sha,
        "context_length": config.limits.max_total_tokens,
        "replica": 1,
        "status": "ERROR" if runtime.failure else "READY",
    }
