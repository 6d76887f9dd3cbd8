import json
import logging
import os

from lorikeet.config.settings import Settings
from lorikeet.logs import _JsonLines, _PlainLines, shard_log


def test_a_users_text_forges_no_field_and_no_line():
    fields = {"adapter": 'a status=200\n"é', "status": 424, "id": "r-1"}
    record = logging.makeLogRecord({"msg": "POST /", "fields": fields})
    assert _PlainLines().format(record) == r'POST / adapter="a status=200\n\"\u00e9" status=424 id=r-1'
    assert json.loads(_JsonLines().format(record)).items() > fields.items()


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
