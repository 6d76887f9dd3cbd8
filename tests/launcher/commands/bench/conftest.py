import sys
import threading

import pytest

from lorikeet.cli import main
from tests.support.mock_completions import MockCompletions


@pytest.fixture
def server():
    with MockCompletions() as mock:
        threading.Thread(target=mock.serve_forever, args=(0.01,), daemon=True).start()
        yield mock
        mock.shutdown()


@pytest.fixture
def bench(server, monkeypatch, capsys):
    """Runs the command on 6 requests of 5 tokens in and 4 out. Returns its status, output and messages."""
    monkeypatch.delenv("API_KEY", raising=False)

    def run(*flags, url=server.url):
        sizes = ["--requests", "6", "--prompt-tokens", "5", "--output-tokens", "4"]
        monkeypatch.setattr(sys, "argv", ["lorikeet", "bench", url, *sizes, *map(str, flags)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run
