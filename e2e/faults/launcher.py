"""kpx with faults patched in: `python launcher.py DIRECTORY run ...`.

Each fault is on while a file of its name is in the directory, so a test can switch it at run time.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

SWITCHES = Path(sys.argv[1] if __name__ == "__main__" else "")


def setting(fault: str) -> str:
    with suppress(FileNotFoundError):
        return (SWITCHES / fault).read_text()
    return ""


def other_layout() -> None:
    """Another version number, and other names for the sets and chains."""
    from kpx.dataplane.nftables import layout

    layout.LAYOUT_VERSION += 1
    layout.versioned = lambda name, generation: f"{name}-next.{generation}"

    from kpx.dataplane.nftables.skeleton import Skeleton

    lines = Skeleton._lines
    Skeleton._lines = lambda self: (line.replace("~", "-next~") for line in lines(self))  # type: ignore[method-assign]


def faulty_netlink() -> None:
    from kpx.dataplane import netlink
    from kpx.net import parse_address

    write, count = netlink.Socket.write, 0

    def faulty_write(self: netlink.Socket, data: bytes) -> list[tuple[int, int]]:
        nonlocal count
        refused = setting("refuse")
        if refused == "everything" or (refused and parse_address(refused) in data):
            data = data.replace(b"kpx\0", b"kpy\0")  # no such table, so the real kernel refuses it
        if scheduler := setting("lose-scheduler").encode():
            data = data.replace(scheduler + b"\0", b"z" * len(scheduler) + b"\0")  # which no kernel has
        failures = write(self, data)
        count += 1
        if setting("kill-after-write") == str(count):
            os.kill(os.getpid(), signal.SIGKILL)
        if setting("terminate-after-write") == str(count):
            os.kill(os.getpid(), signal.SIGTERM)
        return failures

    netlink.Socket.write = faulty_write  # type: ignore[method-assign]


def crashing_library() -> None:
    from kpx.dataplane.nftables import library, loader

    run, real = library.run, loader.__file__
    crash = SWITCHES / "abort.py"
    crash.write_text("import os, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); os.abort()")

    def faulty_run(commands: str) -> None:
        loader.__file__ = str(crash) if setting("crash-library") else real
        run(commands)

    library.run = faulty_run


def meddling() -> None:
    """Run an nft command once, at the end of a full load's writes, when kpx is not listening."""
    from kpx.dataplane.nftables import writer

    write = writer.write

    def meddled(kernel: Any, applied: Any, *rest: Any) -> Any:
        refused = write(kernel, applied, *rest)
        if command := setting("meddle"):
            (SWITCHES / "meddle").unlink()
            subprocess.run(["nft", command.replace(".N", f".{applied.describer.generation}")], check=True)
        return refused

    writer.write = meddled  # type: ignore[assignment]


def late_threads() -> None:
    """Hold one thread back for as long as the switch names it, as a busy scheduler might."""
    run = threading.Thread.run

    def held(self: threading.Thread) -> None:
        while setting("hold-thread") == self.name:
            time.sleep(0.05)
        run(self)

    threading.Thread.run = held  # type: ignore[method-assign]


def dying(owner: Any, method: str, fault: str) -> None:
    original: Callable[..., object] = getattr(owner, method)

    def faulty(*args: object, **kwargs: object) -> object:
        if setting("die") == fault:
            raise RuntimeError(f"injected into thread {threading.current_thread().name}")
        return original(*args, **kwargs)

    setattr(owner, method, faulty)


def dying_workers() -> None:
    from kpx.kube import events, stream
    from kpx.sync.model import Model

    dying(stream, "decode", "watcher")
    dying(events.EventWriter, "_publish", "events")
    dying(Model, "plan", "sync")


def undecodable_service() -> None:
    """The real API server stores no object that kpx cannot decode, so one is damaged on its way in."""
    from kpx.kube import decode

    original = decode.decode

    def faulty(kind: Any, raw: Any, origin: str = "") -> Any:
        data = bytes(raw)
        if b'"name":"damaged"' in data:
            data = data.replace(b'"port":80', b'"port":"eighty"')
        return original(kind, data, origin)

    decode.decode = faulty


def main() -> None:
    del sys.argv[1]
    if setting("other-layout"):
        other_layout()
    undecodable_service()
    faulty_netlink()
    crashing_library()
    meddling()
    late_threads()
    dying_workers()

    from kpx.cli.main import main as kpx

    kpx()


if __name__ == "__main__":
    main()
