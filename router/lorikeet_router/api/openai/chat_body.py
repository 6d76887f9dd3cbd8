"""The body of OpenAI's /v1/chat/completions."""

from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, PlainValidator, model_validator

from lorikeet_router.api.fields.base import Count
from lorikeet_router.api.fields.messages import MessageShape, read_messages
from lorikeet_router.api.fields.tools import ToolFields
from lorikeet_router.api.openai.body import OpenAiBody
from lorikeet_router.config import RouterConfig
from lorikeet_router.errors import InvalidRequestError
from lorikeet_router.pipeline.request import Chat, Message, Request

_EXAMPLE: dict[str, Any] = {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 16}
_Shape = Annotated[list[MessageShape], Field(min_length=1)]


class ChatBody(OpenAiBody, ToolFields):
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    messages: Annotated[tuple[Message, ...], PlainValidator(read_messages, json_schema_input_type=_Shape)]
    logprobs: bool = Field(False, description="Report each token's logprob.")
    top_logprobs: Count = Field(0, description="With `logprobs`, this many likeliest tokens beside each.")
    add_generation_prompt: bool = Field(True, description="Have the template open the assistant's turn.")
    chat_template_kwargs: dict[str, Any] = Field({}, description="Variables for the chat template.")
    guideline: str = Field("", description="For a chat template that has this variable, as ShieldGemma's.")

    @model_validator(mode="after")
    def _refuse_ignored_fields(self) -> Self:
        implied = {"add_special_tokens": False, "apply_chat_template": True, "best_of": self.n}
        self._refuse_ignored("beside `messages`", implied)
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
        variables = self.chat_template_kwargs | ({"guideline": self.guideline} if self.guideline else {})
        chat = Chat(self.messages, self.add_generation_prompt, variables)
        request = self._request(config, chat, self.top_logprobs)
        request = replace(request, prompt=replace(chat, tools=self.offered_tools(request.grammar)))
        # Stop strings would cut calls, so the route matches them. The pipeline refuses too many.
        if request.callable_tools is not None and len(self.stop) <= config.max_stop_sequences:
            request = replace(request, stop=())
        return self._repeated(request)
