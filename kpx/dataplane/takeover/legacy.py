"""iptables-legacy's tables, through its own programs: the kernel offers them only as one blob."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from kpx.dataplane.takeover.chains import TABLES, Contents, Removal, Rule
from kpx.errors import KpxError
from kpx.net import Family

_STEMS: dict[Family, str] = {4: "ip", 6: "ip6"}
_LOCK_WAIT, _TIMEOUT = 30, 600
# A comment may hold anything, line breaks and "-j" included.
_QUOTED = r'"(?:[^"\\]++|\\.)*+"'
_LINE = re.compile(rf'(?:[^\n"]++|{_QUOTED}|")++', re.DOTALL)
_TARGET = re.compile(rf"{_QUOTED}| --comment [^\s\"]+| -[jg] (\S+)", re.DOTALL)


class Legacy:
    def __init__(self, family: Family) -> None:
        self._stem = _STEMS[family]
        self.name = f"{self._stem}tables-legacy"

    def read(self) -> Iterator[Contents]:
        """Only the tables that exist: asking for another would create it."""
        try:
            present = Path(f"/proc/net/{self._stem}_tables_names").read_text().split()
        except FileNotFoundError:
            return
        for table in TABLES:
            if table in present:
                yield parse(table, self._run("save", "-t", table))

    def remove(self, table: str, removal: Removal) -> None:
        lines = [
            f"*{table}",
            *(f":{chain} - [0:0]" for chain in removal.flush),
            *(f"-D {rule.name}" for rule in removal.jumps),
            # Last to first: the program searches its sorted list again after each deletion at the front.
            *(f"-X {chain}" for chain in reversed(removal.delete)),
            "COMMIT\n",
        ]
        self._run("restore", "--noflush", f"--wait={_LOCK_WAIT}", stdin="\n".join(lines))

    def _run(self, verb: str, *arguments: str, stdin: str = "") -> str:
        name = f"{self.name}-{verb}"
        program = shutil.which(name, path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin")
        if not program:
            raise KpxError(f"{name} is missing. Install the distribution's iptables or iptables-legacy")
        try:
            done = subprocess.run(
                [program, *arguments], input=os.fsencode(stdin), capture_output=True, timeout=_TIMEOUT
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise KpxError(f"cannot run {name}: {error}") from None
        if done.returncode:
            raise KpxError(f"{name} failed: {' '.join(done.stderr.decode(errors='replace').split())[:300]}")
        return os.fsdecode(done.stdout)


def parse(table: str, saved: str) -> Contents:
    policies, rules = {}, []
    for found in _LINE.finditer(saved):
        line = found[0]
        if line.startswith(":"):
            chain, policy = line[1:].split()[:2]
            policies[chain] = policy
        elif line.startswith("-A "):
            target = next(filter(None, _TARGET.findall(line)), "")
            rules.append(Rule(line.split(" ", 2)[1], target, line[3:]))
    return Contents(table, policies, rules)
