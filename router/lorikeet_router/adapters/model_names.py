"""Interprets the `model` field of OpenAI's routes, which names the base model or an adapter."""

from lorikeet_router.adapters.ids import BASE_MODEL
from lorikeet_router.config import RuntimeConfig

PLACEHOLDER_MODELS = ("tgi", "dummy")  # what TGI's and the hub's clients send when they have no name


def names_the_base(model: str, config: RuntimeConfig) -> bool:
    return model in (
        "",
        BASE_MODEL,
        config.model.model_id,
        *config.model.served_model_name,
        *PLACEHOLDER_MODELS,
    )


def adapter_id_in(model: str, config: RuntimeConfig) -> str | None:
    """Return the adapter's id, None for the bare base model, or "" for the server's default."""
    if model in (BASE_MODEL, config.model.model_id) and model not in config.model.served_model_name:
        return None
    if names_the_base(model, config):
        return ""
    for base in (config.model.model_id, *config.model.served_model_name):
        if model.startswith(f"{base}:"):  # SGLang's clients write "base:adapter"
            adapter_id = model.removeprefix(f"{base}:") or model
            return None if adapter_id == BASE_MODEL else adapter_id
    return model
