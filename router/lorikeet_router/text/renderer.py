"""Renders chat templates in a pool of sandbox processes.

A thread wouldn't do: a slow template would hold the GIL against every stream, and couldn't be stopped.
"""

import json
import signal

from lorikeet_router.errors import GenerationError, MissingVariableError, TemplateError
from lorikeet_router.pipeline.request import Chat
from lorikeet_router.text import sandbox
from lorikeet_router.text.tokenizer import ChatTemplate
from lorikeet_router.utils.helper_process import HelperLostError, HelperPool, RemoteError

_PROCESSES = 4
_MEMORY_BYTES = 1 << 30
# Marks where a continued message ends. The space shows whether the template trims a message.
_END_MARK = "END_OF_CONTINUED_MESSAGE "


class Renderer:
    def __init__(self, cpu_seconds: float = 2.0) -> None:
        self._cpu_seconds = cpu_seconds
        self._pool = HelperPool(f"{sandbox.__name__}:render", _PROCESSES, cpu_seconds, _MEMORY_BYTES)

    def close(self) -> None:
        self._pool.close()

    async def render(self, template: ChatTemplate | None, chat: Chat) -> str:
        if template is None:
            raise TemplateError(
                "the model has no default chat template; start the server with --chat-template, "
                "or send a plain prompt"
            )
        if "guideline" in chat.variables and "guideline" not in template.source:
            raise TemplateError("the chat template would ignore `guideline`; send it as a message")
        messages = chat.messages
        if chat.continue_final_message:
            messages = (*messages[:-1], {**messages[-1], "content": f"{messages[-1]['content']}{_END_MARK}"})
        variables = {
            **template.tokens,
            **chat.variables,
            "messages": messages,
            "add_generation_prompt": chat.add_generation_prompt,
            "tools": chat.tools and chat.tools.definitions,
            "documents": None,
        }
        try:
            text: bytes = await self._pool.call(template.source, json.dumps(variables))
        except RemoteError as error:
            message = f"the chat template failed on these messages: {str(error)[:500]}"
            if error.kind == "UndefinedError":
                remedy = "send it in the messages or in `chat_template_kwargs`"
                raise MissingVariableError(f"{message}; {remedy}") from None
            raise TemplateError(message) from None
        except HelperLostError as loss:
            if loss.status == -signal.SIGPROF:
                raise TemplateError(
                    f"the chat template was stopped after {self._cpu_seconds:g} s; "
                    "send fewer messages, or correct the template"
                ) from None
            raise GenerationError(
                f"the server's process that renders chat templates {loss}; try again"
            ) from None
        return _up_to_end_mark(text.decode()) if chat.continue_final_message else text.decode()


def _up_to_end_mark(text: str) -> str:
    prompt, mark, rest = text.rpartition(_END_MARK.strip())
    if not mark:
        raise TemplateError("the chat template leaves out the message to continue; send a plain prompt")
    return prompt if rest.startswith(" ") else prompt.rstrip()
