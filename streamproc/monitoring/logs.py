"""The worker's log on standard error, as plain text or as one JSON object per line."""

import logging
import sys
from datetime import UTC, datetime
from typing import Any

from pythonjsonlogger.json import JsonFormatter

from streamproc.config_tables import LogSettings


class _WorkerJsonFormatter(JsonFormatter):
    """Writes the keys `time`, `level`, `logger`, `stream` and `message`, and `exception` if there is one."""

    def add_fields(
        self, log_data: dict[str, Any], record: logging.LogRecord, message_dict: dict[str, Any]
    ) -> None:
        log_data.update(
            time=datetime.fromtimestamp(record.created, UTC).isoformat().replace("+00:00", "Z"),
            level=record.levelname.lower(),
            logger=record.name,
            **self.static_fields,
            # Strict JSON parsers reject lone surrogates, which undecodable file names contain.
            message=record.getMessage().encode(errors="backslashreplace").decode(),
        )
        if "exc_info" in message_dict:
            log_data["exception"] = message_dict["exc_info"]


def create_formatter(settings: LogSettings, stream: str) -> logging.Formatter:
    """Return the formatter for `settings.format`. JSON entries include the stream's name."""
    if settings.format == "json":
        return _WorkerJsonFormatter(static_fields={"stream": stream})
    return logging.Formatter("%(asctime)s %(levelname)s %(message)s")


def configure_logging(settings: LogSettings, stream: str) -> None:
    """Send the logs and warnings of this process to standard error."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(create_formatter(settings, stream))
    # Libraries stay at the warning level, because their debug output is large and may contain credentials.
    logging.basicConfig(
        handlers=[handler], level=logging.ERROR if settings.level == "error" else logging.WARNING
    )
    logging.getLogger("streamproc").setLevel(settings.level.upper())
    logging.captureWarnings(True)
