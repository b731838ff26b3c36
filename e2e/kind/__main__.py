"""Runs a command in a new, sealed kind cluster, which ends with it."""

import argparse
import json
import os
import subprocess
import sys

from e2e.kind import images
from e2e.kind.cluster import IMAGE
from e2e.lab.seal import ROOT, LabError, exec_sealed, search_path


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m e2e.kind", description=__doc__)
    parser.add_argument("--image", default=IMAGE, help="the name to build this checkout's image under")
    parser.add_argument("--prebuilt", default="", help="a kpx image or its archive, to use instead")
    parser.add_argument("--node-image", default="", help="default: kind's own, or else one built here")
    parser.add_argument("--test-image", default="", help="any with python3 3.11 or later; default: kpx's")
    parser.add_argument("--released", action="store_true", help="also load the image of the released commit")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if not options.command:
        parser.error("name a command, such as bash")
    os.environ["PATH"] = search_path()
    try:
        if options.prebuilt:
            kpx = images.save(options.prebuilt, images.KPX_ARCHIVE)
        else:
            kpx = images.build(options.image, images.KPX_ARCHIVE)
        found = images.prepare(kpx, options.node_image, options.test_image, options.released)
    except (LabError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
    create = [sys.executable, "-m", "e2e.kind.create", json.dumps(found, default=str)]
    exec_sealed([str(ROOT / "e2e/kind/workarounds/with-docker"), *create, *options.command])


if __name__ == "__main__":
    main()
