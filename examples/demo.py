"""Serve SmolLM2 with the three example adapters, and show their answers to one question.

This process becomes the server, so Ctrl-C and the exit code are the server's own. A short-lived
visitor process asks the question.
"""

import argparse
import http.client
import json
import os
import shlex
import signal
import socket
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

MODEL_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTER_ROOT = Path(__file__).resolve().parent / "adapters"
ADAPTERS = ("json", "sql", "pirate")
HOST = "127.0.0.1"
QUESTION = "What is the capital of Australia?"
QUESTION_TO_TRY = "Why is the sky blue?"


def request_body(question: str, adapter: str | None) -> str:
    prompt = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    return json.dumps({"inputs": prompt, "parameters": {"adapter_id": adapter, "max_new_tokens": 64}})


def call(port: int, method: str, path: str, body: str | None = None) -> tuple[int, str]:
    with closing(http.client.HTTPConnection(HOST, port, timeout=120)) as connection:
        connection.request(method, path, body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        return response.status, response.read().decode()


def is_healthy(port: int) -> bool:
    try:
        return call(port, "GET", "/health")[0] == 200
    except (OSError, http.client.HTTPException):
        return False


def ask(port: int, adapter: str | None) -> str:
    try:
        status, reply = call(port, "POST", "/generate", request_body(QUESTION, adapter))
    except (OSError, http.client.HTTPException) as error:
        return f"FAILED: {error}"
    return str(json.loads(reply)["generated_text"]) if status == 200 else f"FAILED with {status}: {reply}"


def show_answers(port: int) -> None:
    while not is_healthy(port):
        time.sleep(0.2)
    adapters = (None, *ADAPTERS)
    with ThreadPoolExecutor(len(adapters)) as pool:
        answers = list(pool.map(lambda adapter: ask(port, adapter), adapters))

    lines = ["", f"One model, four requests at once: {QUESTION}", ""]
    for adapter, answer in zip(adapters, answers, strict=True):
        label = f"  {adapter or 'base model':<12}"
        lines.append(textwrap.fill(label + answer.strip(), 100, subsequent_indent=" " * len(label)))
    curl = ["curl", f"http://{HOST}:{port}/generate", "-H", "Content-Type: application/json"]
    curl += ["-d", request_body(QUESTION_TO_TRY, "pirate")]
    lines += ["", "Compare and blend them in the playground:", "", f"  http://{HOST}:{port}/ui"]
    lines += ["", "Or ask from another terminal:", "", f"  {shlex.join(curl)}", "", "Serving until Ctrl-C."]
    print("\n".join(lines), flush=True)


def start_visitor(port: int) -> None:
    """Run `show_answers` in a process that ends with this one at the latest."""
    lifeline, held_by_server = os.pipe()
    os.set_inheritable(held_by_server, True)
    if child := os.fork():
        os.close(lifeline)
        os.waitpid(child, 0)
        return
    if os.fork():  # A second fork, because the server would never reap a child that it didn't start.
        os._exit(0)

    def exit_with_server() -> None:
        os.read(lifeline, 1)
        os._exit(0)

    os.close(held_by_server)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=exit_with_server, daemon=True).start()
    show_answers(port)
    sys.exit()


def free_port(wanted: int) -> int:
    """Refuse a port that is taken: its owner could answer /health while the model is still loading."""
    try:
        with socket.create_server((HOST, wanted)) as probe:
            return int(probe.getsockname()[1])
    except (OSError, OverflowError) as error:
        sys.exit(f"Cannot use port {wanted}: {error}. Choose another with --port.")


def main() -> None:
    parser = argparse.ArgumentParser(description="Serve the demo model and show its adapters' answers.")
    parser.add_argument("--port", type=int, default=3000, help="0 picks a free one (default: 3000)")
    port = free_port(parser.parse_args().port)
    start_visitor(port)
    options = ["--model-id", MODEL_ID, "--adapter-root", str(ADAPTER_ROOT), "--port", str(port)]
    os.execv(sys.executable, [sys.executable, "-m", "lorikeet", "serve", *options])


if __name__ == "__main__":
    main()
