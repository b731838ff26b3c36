"""Runs the commands of a page under docs/ as they are written there, in a copy of the manifests."""

import os
import re
import subprocess
import time
from pathlib import Path

from e2e.lab.seal import ROOT, LabError

_HEADING_OR_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$|^#+ ([^\n]+)$", re.MULTILINE | re.DOTALL)


def commands(page: str) -> dict[str, list[str]]:
    """The `sh` blocks under each heading."""
    found: dict[str, list[str]] = {}
    blocks: list[str] = []
    for language, block, heading in _HEADING_OR_BLOCK.findall((ROOT / "docs" / page).read_text()):
        if heading:
            blocks = found.setdefault(heading, [])
        elif language == "sh":
            blocks.append(block)
    return {heading: blocks for heading, blocks in found.items() if blocks}


class Page:
    """`variables` are those that the page tells its reader to set."""

    def __init__(self, page: str, checkout: Path, **variables: str) -> None:
        self.checkout, self._variables, self._commands = checkout, variables, commands(page)

    def follow(
        self, heading: str, blocks: slice = slice(None), checkout: Path | None = None, without: str = ""
    ) -> str:
        """Returns the output. The first command that fails ends it. `without` is a line to leave out."""
        lines = "".join(self._commands[heading][blocks]).splitlines()
        if without:
            lines.remove(without)
        began = time.time()
        done = subprocess.run(
            ["bash", "-exc", "\n".join(lines)],
            cwd=checkout or self.checkout,
            env=os.environ | self._variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=600,
        )
        clock = time.strftime("%T", time.gmtime(began))
        print(f"--- {clock} {heading} ({time.time() - began:.0f} s)\n{done.stdout}")
        if done.returncode:
            raise LabError(f"the commands under {heading!r} exited {done.returncode}:\n{done.stdout[-4000:]}")
        return done.stdout
