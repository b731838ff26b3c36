"""The child process that runs libnftables: reads commands from standard input, as `nft -f -` does.

Its arguments are the directory that holds the official binding, and its parent's pid.
"""

import os
import sys

NO_LIBRARY = 3
_PR_SET_PDEATHSIG, _SIGKILL = 1, 9


def main() -> int:
    import ctypes

    # An orphan would hold no lock, and could commit into the work of the next kpx.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, _SIGKILL)
    if os.getppid() != int(sys.argv[2]):
        return 1
    sys.path.append(sys.argv[1])
    try:
        from nftables import Nftables

        library = Nftables()
    except (ImportError, OSError) as problem:
        print(problem, file=sys.stderr)
        return NO_LIBRARY
    code, _, error = library.cmd(sys.stdin.read())
    print(error, file=sys.stderr)
    return 1 if code else 0


if __name__ == "__main__":
    sys.exit(main())
