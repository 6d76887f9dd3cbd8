"""The body of OpenAI's /v1/completions."""

from dataclasses import replace
from typing import Self

from pydantic import ConfigDict, Field, model_validator

from lorikeet_router.api.fields.base import MAX_UINT32, Count
from lorikeet_router.api.fields.prompts import Prompts
from lorikeet_router.api.http.errors import StatusError
from lorikeet_router.api.openai.body import MOST_CHOICES, OpenAiBody
from lorikeet_router.config import RouterConfig
from lorikeet_router.errors import InvalidRequestError
from lorikeet_router.pipeline.request import Request


class CompletionsBody(OpenAiBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "The sky is", "max_tokens": 16}]})

    prompt: Prompts = Field(description="A text, a list of token ids, or a list of either.")
    max_tokens: int | None = Field(
        None,
        ge=0,
        le=MAX_UINT32,
        description="By default all that fit. With `echo`, 0 only scores the prompt.",
    )
    logprobs: Count | None = Field(None, description="Report logprobs, with this many likeliest tokens each.")
    echo: bool = Field(False, description="Put the prompt in front of the text, and of the logprobs.")
    best_of: int | None = Field(
        None, ge=1, le=MOST_CHOICES, description="Sample this many answers, and return the likeliest `n`."
    )

    @model_validator(mode="after")
    def _refuse_ignored_fields(self) -> Self:
        if self.unknown.get("suffix"):
            raise StatusError(422, "suffix not supported", "`suffix` is not supported; leave it out")
        self._refuse_ignored("beside `prompt`", {"add_special_tokens": True, "apply_chat_template": False})
        if self.only_echoes and not self.echo:
            raise InvalidRequestError('`max_tokens` 0 would give nothing; raise it, or send "echo": true')
        if self.samples < self.n:
            raise InvalidRequestError(f"`best_of` must be at least `n`, which is {self.n}")
        if self.samples > self.n and (self.stream or self.temperature == 0):
            raise InvalidRequestError(
                "`best_of` picks among finished samples; send it unstreamed, with a temperature above 0"
            )
        return self

    @property
    def characters(self) -> int:
        return sum(len(prompt) for prompt in self.prompt if isinstance(prompt, str))

    @property
    def samples(self) -> int:
        # Clients such as LangChain's send the default of 1 beside any `n`.
        return self.n if self.best_of is None or self.best_of == 1 else self.best_of

    @property
    def only_echoes(self) -> bool:
        return self.max_tokens == 0 and self.max_completion_tokens is None

    def requests(self, config: RouterConfig) -> list[Request]:
        if len(self.prompt) > config.max_client_batch_size:
            raise StatusError(
                422,
                "batch size exceeded",
                f"`prompt` may hold at most {config.max_client_batch_size} prompts "
                f"(--max-client-batch-size), and has {len(self.prompt)}",
            )
        if (answers := len(self.prompt) * self.samples) > config.max_concurrent_requests:
            raise InvalidRequestError(
                f"the server runs at most {config.max_concurrent_requests} prompts at once "
                f"(--max-concurrent-requests), and got {answers}; send fewer prompts, or lower `n`"
            )
        if self.samples > max(self.n, config.max_best_of):
            raise InvalidRequestError(
                f"`best_of` may be at most {config.max_best_of} (--max-best-of), and is {self.samples}"
            )
        shared = replace(
            self._request(config, "", self.logprobs or 0),
            prompt_logprobs=self.echo and self.logprobs is not None,
        )
        if self.only_echoes:  # the step that scores the prompt's end yields a token anyway
            shared = replace(shared, max_new_tokens=1)
        return [one for prompt in self.prompt for one in self._repeated(replace(shared, prompt=prompt))]
