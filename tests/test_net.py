import ipaddress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kpx.net import Cidr, format_address, outermost, parse_address


@pytest.mark.parametrize(
    ("text", "normal"),
    [
        ("010.0.0.08", "10.0.0.8"),
        ("fd00::10.0.0.3", "fd00::a00:3"),
        ("FD00:0::010.0.0.3", "fd00::a00:3"),
        ("fd00::00100:00000", "fd00::100:0"),
        ("::ffff:1.2.3.4", "1.2.3.4"),
    ],
)
def test_addresses_are_read_as_kubernetes_reads_them(text, normal):
    assert format_address(parse_address(text)) == normal


@pytest.mark.parametrize(
    "text", ["", "1.2.3", "1.2.3.256", "1.2.3.4\n", "1.2.3.4\0", "fe80::1%eth0", "\u0661.2.3.4", "\ud800"]
)
def test_anything_else_is_no_address(text):
    with pytest.raises(ValueError, match="not an IP address"):
        parse_address(text)


def test_a_mapped_range_is_ipv4_only_if_its_prefix_covers_the_mapping():
    assert str(Cidr.parse("::ffff:1.2.3.4/120")) == "1.2.3.0/24"
    assert str(Cidr.parse("::ffff:1.2.3.4/24")) == "::/24"


@pytest.mark.parametrize("text", ["10.0.0.0", "10.0.0.0/33", "10.0.0.0/-1", "::/129", "10.0.0.0/8/8", "/8"])
def test_a_bad_cidr_is_refused(text):
    with pytest.raises(ValueError, match="not a CIDR"):
        Cidr.parse(text)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 255), st.integers(22, 32)), max_size=8))
def test_merged_ranges_cover_the_same_addresses_once(ranges):
    texts = [f"10.0.0.{host}/{length}" for host, length in ranges]
    merged = outermost([Cidr.parse(text) for text in texts])
    networks = [ipaddress.ip_network(text, strict=False) for text in texts]
    for address in ipaddress.ip_network("10.0.0.0/24"):
        assert sum(c.covers(address.packed) for c in merged) == any(address in n for n in networks)
