import logging
import sys
from types import SimpleNamespace

from lorikeet_server.startup import progress as module
from lorikeet_server.startup.progress import progress


def test_a_log_gets_a_line_every_few_seconds_and_no_bar(monkeypatch, caplog, capsys):
    caplog.set_level(logging.INFO)
    now = 0
    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now))
    with progress("Loading", 200) as advance:
        for _ in range(10):
            now += 2
            advance(20)
    assert caplog.messages == ["Loading: 30%", "Loading: 60%", "Loading: 90%"]
    assert capsys.readouterr() == ("", "")


def test_a_terminal_gets_a_bar_and_no_lines(monkeypatch, caplog, capsys):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with progress("Loading", 200) as advance:
        advance(200)
    assert "Loading:   0%|" in capsys.readouterr().err
    assert not caplog.messages
