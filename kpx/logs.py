"""Log lines in kube-proxy's two formats, so that log collectors keep their parsers."""

import json
import logging
import sys
import time

from kpx.text import printable

DEBUG_VERBOSITY = 2


def setup_logging(log_format: str, verbosity: int) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Json() if log_format == "json" else _Text())
    # Libraries stay at WARNING whatever -v says: their debug lines can hold credentials.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("kpx").setLevel(logging.DEBUG if verbosity >= DEBUG_VERBOSITY else logging.INFO)
    logging.captureWarnings(True)


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        stamp = time.strftime("%m%d %H:%M:%S", time.localtime(record.created))
        severity = (
            "E" if record.levelno >= logging.ERROR else "W" if record.levelno >= logging.WARNING else "I"
        )
        return (
            f"{severity}{stamp}.{int(record.created % 1 * 1e6):06} {record.process:7} "
            f"{record.filename}:{record.lineno}] {printable(super().format(record))}"
        )


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "ts": round(record.created * 1000, 3),
            "caller": f"{record.filename}:{record.lineno}",
            "level": record.levelname.lower(),
            "msg": record.getMessage(),
        }
        if record.levelno < logging.ERROR:
            entry["v"] = DEBUG_VERBOSITY if record.levelno < logging.INFO else 0
        if record.exc_info:
            entry["err"] = self.formatException(record.exc_info)
        return json.dumps(entry, separators=(",", ":"))
