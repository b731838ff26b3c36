"""Reads the kernel's counts of new connections. A NAT chain sees only the first packet of each."""

from collections import defaultdict

from kpx.dataplane.interface import TargetTraffic
from kpx.dataplane.netlink import each_attr
from kpx.dataplane.nftables.entry import Describer
from kpx.dataplane.nftables.kernel import Kernel, counter_packets
from kpx.dataplane.nftables.layout import DOORS, TABLE, unpack_key, versioned
from kpx.dataplane.nftables.marker import read_marker
from kpx.dataplane.nftables.messages import Table
from kpx.frontend import Frontend, Key
from kpx.net import FAMILIES


def frontend_counts(kernel: Kernel, generation: int) -> dict[Key, int]:
    return {
        unpack_key(family, name, element.key): element.packets or 0
        for family in FAMILIES
        for name in (f"{door}-counted" for door in DOORS)
        for element in kernel.elements(Table(family, TABLE), versioned(name, generation))
    }


def target_counts(kernel: Kernel, frontend: Frontend) -> dict[bytes, TargetTraffic]:
    table = Table(frontend.key.family, TABLE)
    marker = read_marker(kernel, table)
    if marker is None:
        return {}
    describer = Describer(marker.number, counting=True)
    entry = describer.entry(frontend)
    counts: dict[bytes, TargetTraffic] = defaultdict(TargetTraffic)
    for name in entry.slots:
        for element in kernel.elements(table, versioned(name, marker.number)):
            if element.packets is not None and element.key[:-4] == entry.key:
                counts[element.value[:-2]].connections += element.packets
    pools = (frontend.pool, frontend.inside_pool or frontend.pool) if frontend.affinity else ()
    for target in {target for pool in pools for target in pool.targets}:
        for rule in kernel.rules(table, describer.endpoint_chain(frontend, target)):
            for _, expression in each_attr(rule.code):
                if (packets := counter_packets(expression)) is not None:
                    counts[target].connections += packets
    return dict(counts)
