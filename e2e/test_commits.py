"""No packet meets half of a change. The benchmark makes more flips of each kind."""

import pytest

from e2e.flips import FLIPS, flip

pytestmark = pytest.mark.proxies("nftables")


@pytest.mark.parametrize("kind", FLIPS)
def test_a_first_packet_is_treated_as_before_a_change_or_as_after_it(net, node, kind):
    seen, allowed = flip(net, FLIPS[kind], 100, ipv6=list(FLIPS).index(kind) % 3 == 2)
    assert seen
    assert {fate: count for fate, count in seen.items() if fate not in allowed} == {}
