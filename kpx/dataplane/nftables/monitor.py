"""Hears of every change that another program makes to kpx's tables, at no cost while there is none."""

from kpx.dataplane import netlink
from kpx.dataplane.nftables import messages

_GROUP = 7  # NFNLGRP_NFTABLES
_READS = 512  # at a time, so that a busy neighbour cannot hold up an update


class Monitor(netlink.Socket):
    def __init__(self, writer: netlink.Socket, table: str) -> None:
        super().__init__(netlink.NETFILTER, "watch nftables", receive_buffer=16 << 20)
        self.overflowed = False  # notifications were lost; the reader resets it
        self._name = netlink.text(1, table)
        self.filter(netlink.SENDER_FIELD, [writer.raw.getsockname()[0]], keep=False)

    def listen(self) -> None:
        self.join(_GROUP)

    def pause(self) -> None:
        """For a bulk load: while anyone listens, the kernel builds a notification for every element."""
        self.leave(_GROUP)
        while self.notification() is not None:
            pass
        self.overflowed = False

    def poll(self) -> str | None:
        """Who changed the table since the last call, if anyone did."""
        touched = False
        for _ in range(_READS):
            data = self.notification()
            if data is None:
                break
            self.overflowed = self.overflowed or not data
            if not touched and self._name not in data:
                continue
            for kind, _, _, body in netlink.each_message(data):
                if kind & 0xFF != messages.NEWGEN:
                    touched = touched or body.startswith(self._name, 4)
                elif touched:
                    return netlink.read_text(netlink.attrs(body, 4).get(3, b"another program"))
        return "another program" if touched else None
