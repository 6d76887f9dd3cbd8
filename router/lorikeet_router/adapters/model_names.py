"""What `model` means on OpenAI's routes."""

from lorikeet_router.api.fields.base import BASE_MODEL
from lorikeet_router.config import RouterConfig

_PLACEHOLDER_MODELS = ("tgi", "dummy")  # what TGI's and the hub's clients send when they have no name


def names_the_base(model: str, config: RouterConfig) -> bool:
    return model in ("", BASE_MODEL, config.model_id, *config.served_names, *_PLACEHOLDER_MODELS)


def adapter_id_in(model: str, config: RouterConfig) -> str | None:
    """None for the bare base model, and empty if the request leaves the choice to the server."""
    if model in (BASE_MODEL, config.model_id) and model not in config.served_names:
        return None
    if names_the_base(model, config):
        return ""
    for base in (config.model_id, *config.served_names):
        if model.startswith(f"{base}:"):  # SGLang's clients write "base:adapter"
            return model.removeprefix(f"{base}:") or model
    return model
