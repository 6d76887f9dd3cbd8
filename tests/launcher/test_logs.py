import json
import logging
import os

from lorikeet.logs import _JsonLines, _PlainLines
from lorikeet_router.engine.shard_log import shard_log
from lorikeet_server.__main__ import _Records


def test_a_users_text_forges_no_field_and_no_line():
    fields = {"adapter": 'a status=200\n"é', "status": 424, "id": "r-1"}
    record = logging.makeLogRecord({"msg": "POST /", "fields": fields})
    assert _PlainLines().format(record) == r'POST / adapter="a status=200\n\"\u00e9" status=424 id=r-1'
    assert json.loads(_JsonLines().format(record)).items() > fields.items()


def test_a_shards_lines_keep_their_level_and_stray_ones_are_not_lost(caplog):
    caplog.set_level(logging.INFO, "lorikeet_server")
    info, error = (
        _Records().format(logging.makeLogRecord({"levelno": level, "msg": text})).encode() + b"\n"
        for level, text in ((logging.INFO, "50%"), (logging.ERROR, "It failed\nTraceback"))
    )
    with shard_log(relay=True) as log:
        os.write(log, info + b"from C++ \xff\n\nno newline" + error + b"\x1e[40, cut")
    assert [(record.levelname, record.getMessage()) for record in caplog.records] == [
        ("INFO", "50%"),
        ("WARNING", r"from C++ \xff"),
        ("WARNING", "no newline"),
        ("ERROR", "It failed\nTraceback"),
        ("WARNING", "[40, cut"),
    ]
