"""A conversation to a prompt's text, in processes of their own.

A thread wouldn't do: a slow template would hold the GIL against every stream, and couldn't be stopped.
"""

import asyncio
import json
import signal
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, LifoQueue

from lorikeet_router.errors import MissingVariableError, TemplateError
from lorikeet_router.request import Chat
from lorikeet_router.text import sandbox
from lorikeet_router.text.chat_template import ChatTemplate

_PROCESSES = 4  # at most; each is started when the others are busy


class Renderer:
    def __init__(self, cpu_seconds: float = 2.0) -> None:
        self._cpu_seconds = cpu_seconds
        # A thread waits for each answer, so a request that is cancelled leaves no pipe half read.
        self._threads = ThreadPoolExecutor(_PROCESSES, thread_name_prefix="render")
        self._idle: LifoQueue[_Process] = LifoQueue()

    async def render(self, template: ChatTemplate | None, chat: Chat) -> str:
        if template is None:
            raise TemplateError(
                "the model has no default chat template; start the server with --chat-template, "
                "or send a plain prompt"
            )
        if "guideline" in chat.variables and "guideline" not in template.source:
            raise TemplateError("the chat template would ignore `guideline`; send it as a message")
        variables = {
            **template.tokens,
            **chat.variables,
            "messages": chat.messages,
            "add_generation_prompt": chat.add_generation_prompt,
            "tools": chat.tools and chat.tools.definitions,
            "documents": None,
        }
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, self._render, template.source, variables)

    def _render(self, source: str, variables: dict[str, object]) -> str:
        question = json.dumps([source, variables]).encode() + b"\n"
        process = self._take()
        line = process.ask(question)
        if not line.endswith(b"\n"):
            status = process.end()
            if status != -signal.SIGPROF:
                raise RuntimeError(f"the process that renders chat templates ended with status {status}")
            raise TemplateError(
                f"the chat template was stopped after {self._cpu_seconds:g} s; "
                "send fewer messages, or correct the template"
            )
        self._idle.put(process)
        answer: dict[str, str] = json.loads(line)
        if "undefined" in answer:
            raise MissingVariableError(
                f"the chat template failed on these messages: {answer['undefined']}; "
                "send it in the messages or in `chat_template_kwargs`"
            )
        if "error" in answer:
            raise TemplateError(f"the chat template failed on these messages: {answer['error']}")
        return answer["text"]

    def _take(self) -> "_Process":
        with suppress(Empty):
            while True:
                if (process := self._idle.get_nowait()).is_alive:
                    return process
        return _Process(self._cpu_seconds)


class _Process:
    """It ends when its input closes, so it can't outlive the server, however that dies."""

    def __init__(self, cpu_seconds: float) -> None:
        command = [sys.executable, "-P", sandbox.__file__, str(cpu_seconds)]
        # In its own session, Ctrl-C doesn't reach it.
        self._child = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        self.end = weakref.finalize(self, _end, self._child)

    @property
    def is_alive(self) -> bool:
        return self._child.poll() is None

    def ask(self, question: bytes) -> bytes:
        """The answer's line, which is unfinished if the process has died."""
        assert self._child.stdin and self._child.stdout
        with suppress(BrokenPipeError):
            self._child.stdin.write(question)
            self._child.stdin.flush()
        return self._child.stdout.readline()


def _end(child: subprocess.Popen[bytes]) -> int:
    with suppress(BrokenPipeError), child:  # closes the pipes
        pass
    return child.wait()
