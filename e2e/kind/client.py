"""Connects to the lab's backend from a pod: `python client.py HOST PORT TCP|UDP COUNT`.

It prints each answer, or "rejected", "dropped" or "failed", on a line. With a COUNT of 0 it goes on until
its input ends, for ten minutes at most. Like the backend, it needs only the standard library.
"""

import select
import socket
import sys
import time

_TIMEOUT, _INTERVAL, _LIMIT = 3, 0.02, 600


def ask(host: str, port: int, protocol: str) -> str:
    kind = socket.SOCK_DGRAM if protocol == "UDP" else socket.SOCK_STREAM
    try:
        with socket.socket(socket.AF_INET, kind) as sock:
            sock.settimeout(_TIMEOUT)
            sock.connect((host, port))
            if protocol == "UDP":
                sock.send(b"?\n")
            return sock.recv(512).decode().strip() or "failed"
    except TimeoutError:
        return "dropped"
    except ConnectionRefusedError:
        return "rejected"
    except OSError:
        return "failed"


def main(host: str, port: int, protocol: str, count: int) -> None:
    for _ in range(count):
        print(answer := ask(host, port, protocol), flush=True)
        if " " not in answer:
            break
    deadline = time.monotonic() + _LIMIT
    while not count and time.monotonic() < deadline and not select.select([sys.stdin], [], [], _INTERVAL)[0]:
        print(ask(host, port, protocol), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3], int(sys.argv[4]))
