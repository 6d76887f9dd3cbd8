import logging
import os

from lorikeet.logs import shard_log
from lorikeet.settings import Settings


def test_a_shards_lines_keep_their_level_and_stray_ones_are_not_lost(caplog):
    caplog.set_level(logging.INFO, "lorikeet_server")
    with shard_log(Settings(log_level=logging.WARNING)) as log:
        os.write(log, b"10:00:00 INFO 50%\nfrom C++ \xff\n\n10:00:01 ERROR It failed\nTraceback")
    assert [(record.levelname, record.getMessage()) for record in caplog.records] == [
        ("INFO", "50%"),
        ("WARNING", r"from C++ \xff"),
        ("ERROR", "It failed"),
        ("ERROR", "Traceback"),
    ]
