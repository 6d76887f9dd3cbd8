"""The body of OpenAI's /v1/chat/completions."""

from typing import Annotated, Any, Self

from pydantic import Field, PlainValidator, model_validator

from lorikeet_router.api.fields import Count
from lorikeet_router.api.messages import read_messages
from lorikeet_router.api.openai_body import OpenAiBody
from lorikeet_router.config import RouterConfig
from lorikeet_router.errors import InvalidRequestError
from lorikeet_router.request import Chat, Message, Request


class ChatBody(OpenAiBody):
    messages: Annotated[tuple[Message, ...], PlainValidator(read_messages)]
    logprobs: bool = False
    top_logprobs: Count = 0
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _refuse_ignored_fields(self) -> Self:
        self._refuse_ignored("beside `messages`", {"add_special_tokens": False, "apply_chat_template": True})
        if self.unknown.get("prompt"):
            raise InvalidRequestError("`prompt` would be ignored here; post it to /v1/completions")
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError('`top_logprobs` would be ignored; send "logprobs": true with it')
        for name in ("messages", "add_generation_prompt", "continue_final_message", "tools", "documents"):
            if name in self.chat_template_kwargs:
                raise InvalidRequestError(f"`chat_template_kwargs` can't set `{name}`; leave it out there")
        return self

    @property
    def characters(self) -> int:
        return sum(len(str(message["content"])) for message in self.messages)

    def requests(self, config: RouterConfig) -> list[Request]:
        chat = Chat(self.messages, self.add_generation_prompt, self.chat_template_kwargs)
        return [self._request(config, chat, self.top_logprobs)]
