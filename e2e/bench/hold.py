"""Keeps a loaded lab open, and serves later commands from it over a Unix socket."""

import json
import os
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import closing, redirect_stdout
from pathlib import Path
from typing import Any, TextIO

from e2e.bench.loaded import Lab, loaded
from e2e.bench.results import DIRECTORY
from e2e.bench.site import Site
from e2e.bench.trial import make_proxy
from e2e.lab.seal import LabError

Request = dict[str, Any]


def _address(size: str) -> Path:
    return DIRECTORY / f"{size}.sock"


def _connect(size: str) -> socket.socket | None:
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    if sock.connect_ex(str(_address(size))):
        sock.close()
        return None
    return sock


def ask(size: str, request: Request) -> int:
    """Have the held lab serve a request, writing to this process's output. Returns its exit code."""
    if not (sock := _connect(size)):
        raise LabError(f"no lab of size {size} is held: start one with `python -m e2e.bench hold {size}`")
    with sock:
        socket.send_fds(sock, [json.dumps(request).encode()], [1])
        return int(sock.recv(16) or 1)


def hold(size: str, minutes: float, measure: Callable[[Lab, Request], bool]) -> None:
    if other := _connect(size):
        other.close()
        raise LabError(f"a lab of size {size} is held already")
    DIRECTORY.mkdir(exist_ok=True)
    _address(size).unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.bind(str(_address(size)))
        try:
            _address(size).chmod(0o600)  # whoever connects runs commands as this user
            server.listen()  # before loading, so that an early request waits
            with loaded(size) as lab:
                print(f"{size} is held for {minutes:g} minutes", flush=True)
                deadline = time.monotonic() + 60 * minutes
                while (left := deadline - time.monotonic()) > 0:
                    server.settimeout(left)
                    if not _serve(server, lab, measure):
                        break
        finally:
            _address(size).unlink()


def _serve(server: socket.socket, lab: Lab, measure: Callable[[Lab, Request], bool]) -> bool:
    """Whether to go on."""
    try:
        client, _ = server.accept()
    except TimeoutError:
        return False
    with client:
        message, descriptors, _, _ = socket.recv_fds(client, 65536, 1)
        if not descriptors:
            return True
        request = json.loads(message)
        try:
            with open(descriptors[0], "w") as output, redirect_stdout(output):
                if "command" in request:
                    code = _execute(lab, request["command"], output)
                else:
                    code = int("parts" in request and not measure(lab, request))
            client.send(str(code).encode())
        except BrokenPipeError:
            print("a client left early", flush=True)
    return "release" not in request


def _execute(lab: Lab, command: list[str], output: TextIO) -> int:
    with closing(Site(lab.network)) as site:
        flags = " ".join(make_proxy(lab, site, "kpx").arguments())
        env = os.environ | {"KUBECONFIG": str(lab.cluster.kubeconfig), "FLAGS": flags}
        argv = site.node.command(*command)
        return subprocess.call(argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env)
