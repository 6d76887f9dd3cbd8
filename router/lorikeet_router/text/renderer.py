"""Renders chat templates in sandbox processes.

A thread wouldn't do: a slow template would hold the GIL against every stream, and couldn't be stopped.
"""

import asyncio
import json
import logging
import signal
import socket
import subprocess
import sys
import threading
import weakref
from contextlib import suppress

from lorikeet_router.errors import GenerationError, MissingVariableError, TemplateError
from lorikeet_router.pipeline.request import Chat
from lorikeet_router.text import sandbox
from lorikeet_router.text.chat_template import ChatTemplate
from lorikeet_router.utils.fair_share import FairSemaphore

logger = logging.getLogger(__name__)

_PROCESSES = 4  # at most; each is started when the others are busy
_ATTEMPTS = 2
_STALL_SECONDS = 30.0  # a process that uses no CPU time would never reach its limit


class Renderer:
    def __init__(self, cpu_seconds: float = 2.0) -> None:
        self._cpu_seconds = cpu_seconds
        self._slots = FairSemaphore(_PROCESSES)
        self._idle: list[_Process] = []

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
        async with self._slots.slot():
            answer = await self._ask(json.dumps([template.source, variables]).encode() + b"\n")
        if "undefined" in answer:
            raise MissingVariableError(
                f"the chat template failed on these messages: {answer['undefined']}; "
                "send it in the messages or in `chat_template_kwargs`"
            )
        if "error" in answer:
            raise TemplateError(f"the chat template failed on these messages: {answer['error']}")
        return answer["text"]

    async def _ask(self, question: bytes) -> dict[str, str]:
        """Ask an idle process. If it is lost through no fault of the template, ask a new one."""
        for attempt in range(_ATTEMPTS):
            self._idle = [process for process in self._idle if process.is_alive]
            try:
                process = self._idle.pop() if self._idle and not attempt else _Process(self._cpu_seconds)
                async with asyncio.timeout(_STALL_SECONDS):
                    reply = await process.ask(question)
            except TimeoutError:
                cause = f"gave no answer in {_STALL_SECONDS:g} s"
            except OSError as error:
                cause = f"could not be started ({error.strerror})"
            else:
                if isinstance(reply, dict):
                    self._idle = [*self._idle, process][-_PROCESSES:]
                    return reply
                if reply == -signal.SIGPROF:
                    raise TemplateError(
                        f"the chat template was stopped after {self._cpu_seconds:g} s; "
                        "send fewer messages, or correct the template"
                    )
                cause = f"was killed by signal {-reply}" if reply < 0 else f"exited with status {reply}"
            logger.warning("A process that renders chat templates %s", cause)
        raise GenerationError(f"the server's process that renders chat templates {cause}; try again")


class _Process:
    """A sandbox process. It exits when its socket closes, so it can't outlive the server."""

    def __init__(self, cpu_seconds: float) -> None:
        command = [sys.executable, "-P", sandbox.__file__, str(cpu_seconds)]
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        weakref.finalize(self, self._socket.close)
        with theirs:
            # In its own session, Ctrl-C doesn't reach it.
            end = theirs.fileno()
            self._child = subprocess.Popen(command, stdin=end, stdout=end, start_new_session=True)
        threading.Thread(target=self._child.wait, name="reap renderer", daemon=True).start()

    @property
    def is_alive(self) -> bool:
        return self._child.returncode is None

    async def ask(self, question: bytes) -> dict[str, str] | int:
        """Return the answer, or the exit status if the process dies. Cancelling kills the process."""
        loop, line = asyncio.get_running_loop(), bytearray()
        try:
            with suppress(ConnectionError):
                await loop.sock_sendall(self._socket, question)
                while chunk := await loop.sock_recv(self._socket, 1 << 18):
                    line += chunk
                    if chunk.endswith(b"\n"):
                        return dict(json.loads(line))
            while self._child.returncode is None:  # the socket closes just before the status is known
                await asyncio.sleep(0.005)
            return self._child.returncode
        except asyncio.CancelledError:
            self._child.kill()
            raise
