import json
import re
import subprocess
import sys

SCRIPT = """
import logging, sys
from kpx.logs import setup_logging
setup_logging(sys.argv[1], int(sys.argv[2]))
log = logging.getLogger("kpx.anything")
log.debug("detail")
logging.getLogger("urllib3").debug("Authorization: Bearer")
log.warning("name %s", "a\\nE0101 forged\\x1b[2J")
try:
    1 / 0
except ZeroDivisionError:
    log.exception("failed")
"""


def lines(log_format, verbosity):
    command = [sys.executable, "-c", SCRIPT, log_format, str(verbosity)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()


def test_a_text_record_is_one_klog_line_with_users_text_escaped():
    warning, error = lines("text", 0)
    assert re.fullmatch(r"W\d{4} [\d:]{8}\.\d{6} +\d+ <string>:\d+\] name a\\nE0101 forged\\x1b\[2J", warning)
    assert error.startswith("E") and "ZeroDivisionError" in error


def test_json_records_keep_the_text_and_verbosity_adds_only_our_own_debug_lines():
    detail, warning, error = map(json.loads, lines("json", 9))
    assert (detail["msg"], detail["v"]) == ("detail", 2)
    assert (warning["msg"], warning["level"]) == ("name a\nE0101 forged\x1b[2J", "warning")
    assert "ZeroDivisionError" in error["err"]
