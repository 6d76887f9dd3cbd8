"""The route table. To add a dialect, list its routes here, and its `Dialect` if it has its own errors."""

from collections.abc import Mapping, Sequence

from lorikeet_router.api.admin import adapters, health, info, metrics, uploads
from lorikeet_router.api.anthropic import messages
from lorikeet_router.api.anthropic.dialect import AnthropicDialect
from lorikeet_router.api.http import docs, playground
from lorikeet_router.api.http.errors import NATIVE, Dialect
from lorikeet_router.api.http.route import Route
from lorikeet_router.api.openai import chat, completions, embeddings, models
from lorikeet_router.api.openai.dialect import OpenAiDialect
from lorikeet_router.api.responses import responses
from lorikeet_router.api.tgi import generate, pooling, tokenize
from lorikeet_router.api.vllm import controls, tokens
from lorikeet_router.api.vllm import generate as token_generation
from lorikeet_router.api.xinference import routes as xinference
from lorikeet_router.config import ServerConfig

SECTIONS: Mapping[str, Sequence[Route]] = {  # by their headings in the OpenAPI document
    "Generating": generate.ROUTES,
    "OpenAI": [*chat.ROUTES, *completions.ROUTES, *responses.ROUTES, *embeddings.ROUTES, *models.ROUTES],
    "Anthropic": messages.ROUTES,
    "Tokens, embeddings and labels": [*tokenize.ROUTES, *tokens.ROUTES, *pooling.ROUTES],
    "Adapters": [*adapters.ROUTES, *uploads.ROUTES],
    "Training loops": [*token_generation.ROUTES, *controls.ROUTES],
    "Server": [*health.ROUTES, *info.ROUTES, *metrics.ROUTES, *docs.ROUTES, *playground.ROUTES],
}
ROUTES = [route for routes in SECTIONS.values() for route in routes]
# The longest prefix comes first.
DIALECTS = (token_generation.TokensDialect(), AnthropicDialect(), OpenAiDialect(), NATIVE)


def sections_of(config: ServerConfig) -> Mapping[str, Sequence[Route]]:
    """The routes that this server has. Xinference's come first, since /v1/models/{name} would match them."""
    return {"Base models": xinference.ROUTES, **SECTIONS} if config.auth.allow_model_launch else SECTIONS


def routes_of(config: ServerConfig) -> list[Route]:
    return [route for routes in sections_of(config).values() for route in routes]


def dialect_at(path: str, config: ServerConfig | None = None) -> Dialect:
    found = next((dialect for dialect in DIALECTS if path.startswith(dialect.prefix)), NATIVE)
    is_xinference = config is not None and config.auth.allow_model_launch and type(found) is OpenAiDialect
    return xinference.DIALECT if is_xinference else found
