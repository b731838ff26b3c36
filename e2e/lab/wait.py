"""Waiting for conditions, with limits that stretch under emulation."""

import os
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

IN_VM = "KPX_LAB_VM" in os.environ
SLOWDOWN = 4 if IN_VM else 1


def until(condition: Callable[[], T | None], what: str, timeout: float = 30) -> T:
    """Poll until the condition returns something true, and return that."""
    deadline = time.monotonic() + timeout * SLOWDOWN
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout * SLOWDOWN:g} s for {what}")
        time.sleep(0.05 * SLOWDOWN)
    return result
