import json
import logging

from streamproc.config_tables import LogSettings
from streamproc.monitoring.logs import create_formatter


def test_json_log_entry_has_the_documented_keys():
    formatter = create_formatter(LogSettings(format="json"), "riders")
    record = logging.LogRecord("streamproc.worker", logging.ERROR, "", 0, "file %s", ("a\udcff",), None)
    record.created = 1.5
    assert json.loads(formatter.format(record)) == {
        "time": "1970-01-01T00:00:01.500000Z",
        "level": "error",
        "logger": "streamproc.worker",
        "stream": "riders",
        "message": "file a\\udcff",
    }
    record.exc_info = (OSError, OSError("disk full"), None)
    assert json.loads(formatter.format(record))["exception"] == "OSError: disk full"
