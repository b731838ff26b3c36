"""Who may connect to a Service's load balancer addresses."""

from collections.abc import Sequence
from functools import cached_property
from hashlib import blake2b

from kpx.kube.objects import Service
from kpx.net import Cidr, Family, family_of, outermost
from kpx.plan.limits import MAX_SOURCE_RANGES
from kpx.plan.node import NodeView


class _Ranges(tuple[Cidr, ...]):
    """Each frontend is compared with its last state, and thousands may share thousands of ranges."""

    @cached_property
    def _digest(self) -> bytes:
        return blake2b(b"".join([b"%b/%d," % cidr for cidr in self])).digest()

    @cached_property
    def _hash(self) -> int:
        return super().__hash__()

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self._digest == other._digest if isinstance(other, _Ranges) else super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


def allowed_sources(
    service: Service, family: Family, captured: Sequence[bytes], node: NodeView
) -> tuple[Cidr, ...] | None:
    """None is everyone. Ranges past the limit are left out, which lets fewer in and never more."""
    size = 4 if family == 4 else 16
    ranges = [cidr for cidr in service.source_ranges if len(cidr.first) == size]
    if not ranges:
        return None
    del ranges[MAX_SOURCE_RANGES:]
    # A node that holds the load balancer's address uses it as the source of its own requests.
    lengths = {cidr.length for cidr in ranges}
    own = {Cidr.of(a, length) for a in node.addresses if family_of(a) == family for length in lengths}
    if not own.isdisjoint(ranges):
        ranges += map(Cidr.of, captured)
    return _Ranges(outermost(ranges))
