"""Which virtual servers and addresses are ours. IPVS has no mark of ownership, so an nftables table says.

An entry is written before the thing is made and erased after it is gone, so a crash orphans nothing.
The table also keeps the node's own listeners from answering on bound addresses.
"""

from collections import defaultdict
from collections.abc import Iterable

from kpx.dataplane.nftables import library, messages
from kpx.dataplane.nftables.kernel import Kernel
from kpx.dataplane.nftables.layout import IP, IPVS_TABLE, LAYOUT_VERSION, MARKER_CHAIN, pack_key, unpack_key
from kpx.dataplane.nftables.messages import Table
from kpx.dataplane.nftables.monitor import Monitor
from kpx.dataplane.nftables.skeleton import REFUSE
from kpx.dataplane.nftables.writer import commit_in_parts
from kpx.frontend import Key
from kpx.net import FAMILIES, Family, family_of

Record = Key | bytes  # a virtual server, or a bound address


def table_text(family: Family) -> str:
    where, address = f"{IP[family]} {IPVS_TABLE}", f"ipv{family}_addr"
    lines = [
        f"add table {where}",
        f"add set {where} servers {{ type {address} . inet_proto . inet_service; }}",
        f"add set {where} bound {{ type {address}; }}",
        f"add chain {where} {MARKER_CHAIN}",
        # After IPVS, at priority 98 and 99, has taken what is for a virtual server.
        f"add chain {where} guard {{ type filter hook input priority 110; policy accept; }}",
        f"flush table {where}",
        f'add rule {where} {MARKER_CHAIN} return comment "layout={LAYOUT_VERSION}"',
        *(f"add rule {where} guard ct state new {IP[family]} daddr @bound {refusal}" for refusal in REFUSE),
    ]
    return "\n".join(lines) + "\n"


def read_records(kernel: Kernel) -> set[Record]:
    records: set[Record] = set()
    for table in (Table(family, IPVS_TABLE) for family in FAMILIES):
        records |= {
            unpack_key(table.family, "addr-frontends", e.key) for e in kernel.elements(table, "servers")
        }
        records |= {element.key for element in kernel.elements(table, "bound")}
    return records


class Ownership:
    def __init__(self) -> None:
        self.records: set[Record] = set()
        self._kernel = Kernel()
        self._monitor = Monitor(self._kernel, IPVS_TABLE)
        self._tables: list[Table] = []

    def close(self) -> None:
        self._kernel.close()
        self._monitor.close()

    def open(self, families: Iterable[Family]) -> None:
        """Make or mend the table. What was known before is kept, in case the ruleset was flushed."""
        self._monitor.pause()
        self._tables = [Table(family, IPVS_TABLE) for family in families]
        known = self.records | read_records(self._kernel)
        commands = "".join(table_text(table.family) for table in self._tables)
        try:
            library.run(commands)
        except library.RulesRefused:
            self.records = known
            self._delete_tables()
            library.run(commands)
        self.records = read_records(self._kernel)
        self.record(known)

    def listen(self) -> None:
        self._monitor.listen()
        self._monitor.overflowed = True  # nothing was heard during the load

    def drift(self) -> str | None:
        if culprit := self._monitor.poll():
            return f"{culprit} changed table {IPVS_TABLE}"
        if self._monitor.overflowed:
            self._monitor.overflowed = False
            if not all(self._kernel.rules(table, "guard") for table in self._tables):
                return f"table {IPVS_TABLE} is gone"
        return None

    def record(self, records: Iterable[Record]) -> None:
        new = set(records) - self.records
        self._write(messages.NEWSETELEM, new)
        self.records |= new

    def erase(self, records: Iterable[Record]) -> None:
        old = self.records.intersection(records)
        self._write(messages.DELSETELEM, old)
        self.records -= old

    def remove(self) -> None:
        self._delete_tables()
        self.records = set()

    def _delete_tables(self) -> None:
        tables = (Table(family, IPVS_TABLE) for family in FAMILIES)
        self._kernel.commit([table.delete() for table in tables if self._kernel.has_table(table)])

    def _write(self, kind: int, records: Iterable[Record]) -> None:
        packed: dict[tuple[Family, str], list[bytes]] = defaultdict(list)
        for record in records:
            if isinstance(record, Key):
                packed[record.family, "servers"].append(messages.element(pack_key(record, "addr")))
            else:
                packed[family_of(record), "bound"].append(messages.element(record))
        batch = [
            m for (f, name), items in packed.items() for m in Table(f, IPVS_TABLE).elements(kind, name, items)
        ]
        commit_in_parts(self._kernel, batch)
