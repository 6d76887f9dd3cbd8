"""The body of OpenAI's /v1/completions."""

from typing import Annotated, Self

from pydantic import PlainValidator, model_validator

from lorikeet_router.api.fields import MAX_UINT32, Count, whole_characters
from lorikeet_router.api.openai_body import OpenAiBody
from lorikeet_router.config import RouterConfig
from lorikeet_router.errors import InvalidRequestError
from lorikeet_router.request import Request

Prompt = str | tuple[int, ...]


def _prompts(value: object) -> list[Prompt]:
    if isinstance(value, list) and value and isinstance(value[0], str | list):
        return [_prompt(item) for item in value]
    return [_prompt(value)]


def _prompt(value: object) -> Prompt:
    if value in ("", []):
        raise ValueError("must not be empty")
    if isinstance(value, str):
        return whole_characters(value)
    if isinstance(value, list) and all(type(item) is int and 0 <= item <= MAX_UINT32 for item in value):
        return tuple(value)
    raise ValueError("must be a string, a list of token ids, or a list of either")


class CompletionsBody(OpenAiBody):
    prompt: Annotated[list[Prompt], PlainValidator(_prompts)]
    logprobs: Count | None = None

    @model_validator(mode="after")
    def _refuse_ignored_fields(self) -> Self:
        self._refuse_ignored("beside `prompt`", {"add_special_tokens": True, "apply_chat_template": False})
        return self

    @property
    def characters(self) -> int:
        return sum(len(prompt) for prompt in self.prompt if isinstance(prompt, str))

    def requests(self, config: RouterConfig) -> list[Request]:
        if len(self.prompt) > config.max_client_batch_size:
            raise InvalidRequestError(
                f"`prompt` may hold at most {config.max_client_batch_size} prompts, "
                f"and has {len(self.prompt)}"
            )
        return [self._request(config, prompt, self.logprobs or 0) for prompt in self.prompt]
