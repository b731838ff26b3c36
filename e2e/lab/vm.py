"""Run a command on the distribution's kernel, under QEMU: `python -m e2e.lab.vm CMD...`.

This is for hosts whose kernel lacks IPVS or SCTP. The guest sees the host's files, and its writes are
thrown away. QEMU itself runs sealed. Each of the guest's links ends in a namespace with nothing in it but
an API server, which would be too slow inside.
"""

import compileall
import fcntl
import os
import shlex
import struct
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from xmlrpc.server import SimpleXMLRPCServer

from e2e.lab.addresses import API_SERVER, NODE
from e2e.lab.cluster import VM_LINKS
from e2e.lab.controlplane import RPC_PORT, ControlPlane
from e2e.lab.host import Host
from e2e.lab.seal import ROOT, SCRATCH, exec_sealed, is_sealed, search_path

FILES = ROOT / ".tools/vm"
TIME_LIMIT = 3 * 3600
# For each one that it has to load, the kernel plays a whole transaction again, which is slow under emulation.
_MODULES = (
    "nft_chain_nat nft_nat nft_masq nft_redir nft_ct nft_fib_ipv4 nft_fib_ipv6 nft_numgen nft_hash "
    "nft_reject_ipv4 nft_reject_ipv6"
)
_TUNSETIFF, _IFF_TAP, _IFF_NO_PI = 0x400454CA, 0x2, 0x1000  # linux/if_tun.h


def _job(command: list[str]) -> str:
    """The guest's script. What it writes to the second serial port is the exit code."""
    passed_on = {k: v for k, v in os.environ.items() if k.startswith(("KPX_", "PYTHON", "PYTEST_", "CI"))}
    environment = {**passed_on, "PATH": search_path(), "HOME": "/root", "LANG": "C.UTF-8", "KPX_LAB_VM": "1"}
    return f"""
        export {shlex.join(f"{key}={value}" for key, value in environment.items())} PYTHONUNBUFFERED=1
        mkdir -p {SCRATCH} /lib/modules
        mount -n --bind {shlex.quote(str(FILES))}/root/lib/modules /lib/modules
        modprobe --all {_MODULES}
        ip link set lo up
        cd {shlex.quote(os.getcwd())} && {shlex.join(command)}
        echo $? >/dev/vport0p2
        # Whatever the command left running holds the output open.
        sleep 0.5; echo o >/proc/sysrq-trigger
    """


def _offer_control_plane(number: int) -> Host:
    """Make the far end of one link: a tap, and a ControlPlane that the guest drives."""
    host = Host(f"control{number}", f"vm{os.getpid()}")
    host.ip("link set lo up", "link add lan up type bridge", f"address add {API_SERVER}/24 dev lan")
    host.ip(f"route add default via {NODE}")
    with host.entered():
        server = SimpleXMLRPCServer((API_SERVER, RPC_PORT), allow_none=True, logRequests=False)
    server.register_instance(ControlPlane(host))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return host


def _open_tap(host: Host) -> int:
    with host.entered():
        tap = os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", b"tap", _IFF_TAP | _IFF_NO_PI))
    host.ip("link set tap up master lan")
    return tap


def _qemu(work: Path, taps: list[int], output: int) -> list[str]:
    options = [
        # A plain processor: emulated vector instructions are slower than doing without.
        "-accel tcg,thread=multi -cpu qemu64",
        f"-smp {min(os.cpu_count() or 1, 4)} -m 3G -nodefaults -display none -no-reboot",
        f"-serial file:{work}/console -device virtio-serial",
        f"-chardev file,id=output,path=/proc/self/fd/{output} -device virtserialport,chardev=output,nr=1",
        f"-chardev file,id=code,path={work}/code -device virtserialport,chardev=code,nr=2",
        "-virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap",
        *(f"-netdev tap,id=n{tap},fd={tap} -device virtio-net-pci,netdev=n{tap},romfile=" for tap in taps),
    ]
    boot = f"console=ttyS0 quiet panic=-1 mitigations=off init_on_alloc=0 no_timer_check job={work}/job"
    images = ["-kernel", str(FILES / "kernel"), "-initrd", str(FILES / "initrd"), "-append", boot]
    return [
        "timeout",
        "--foreground",
        str(TIME_LIMIT),
        "qemu-system-x86_64",
        *" ".join(options).split(),
        *images,
    ]


def run(command: list[str]) -> int:
    work = Path(tempfile.mkdtemp(dir=SCRATCH, prefix="vm-"))
    (work / "job").write_text(_job(command))
    taps = [_open_tap(_offer_control_plane(number)) for number in range(VM_LINKS)]
    reader, writer = os.pipe()
    with subprocess.Popen(_qemu(work, taps, writer), stdin=subprocess.DEVNULL, pass_fds=[*taps, writer]):
        os.close(writer)
        while chunk := os.read(reader, 65536):
            sys.stdout.buffer.write(chunk)
            sys.stdout.flush()
    code, console = (path.read_text() if path.exists() else "" for path in (work / "code", work / "console"))
    if not code:
        sys.exit(f"{console[-4000:]}\nthe VM stopped before the command ended")
    return int(code)


def main(command: list[str]) -> int:
    if not command:
        sys.exit("usage: python -m e2e.lab.vm CMD...")
    if not (FILES / "initrd").exists():
        sys.exit("the VM's kernel is missing: scripts/setup-vm fetches it")
    if not is_sealed():
        for package in ("kpx", "e2e"):  # The guest would compile them slowly, at every boot.
            compileall.compile_dir(ROOT / package, quiet=2)
        exec_sealed([sys.executable, "-m", "e2e.lab.vm", *command])
    return run(command)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
