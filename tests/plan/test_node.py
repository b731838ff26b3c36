import pytest

from kpx.config import load_settings
from kpx.net import format_address, parse_address
from kpx.plan.node import Host, health_check_addresses, node_rules

PRESENT = "10.0.0.1 127.0.0.1 192.168.0.1 ::1 fd00::1 fd01::1"
HOST = Host(
    addresses=frozenset(map(parse_address, PRESENT.split())),
    routed_from=(parse_address("10.0.0.1"), parse_address("fd00::1")),
)


@pytest.mark.parametrize(
    ("given", "node_ports", "health_ports"),
    [
        ("primary", "10.0.0.1 fd00::1", "10.0.0.1 fd00::1"),
        ("all", "10.0.0.1 192.168.0.1 fd00::1 fd01::1", "0.0.0.0 ::"),
        ("primary,all", "10.0.0.1 192.168.0.1 fd00::1 fd01::1", "0.0.0.0 ::"),
        ("0.0.0.0/0", "10.0.0.1 192.168.0.1 fd00::1 fd01::1", "0.0.0.0 ::"),
        ("192.168.0.0/16", "192.168.0.1 fd00::1 fd01::1", "192.168.0.1 ::"),
        ("0.0.0.0/0,fd01::/16", "10.0.0.1 192.168.0.1 fd01::1", "0.0.0.0 fd01::1"),
        ("primary,192.168.0.0/16", "10.0.0.1 192.168.0.1 fd00::1", "10.0.0.1 192.168.0.1 fd00::1"),
        ("primary,localhost", "10.0.0.1 fd00::1", "10.0.0.1 127.0.0.1 ::1 fd00::1"),
        ("localhost", "", "127.0.0.1 ::1"),
    ],
)
def test_keywords_and_ranges_choose_the_addresses_of_each_family(given, node_ports, health_ports):
    settings = load_settings({"nodeport-addresses": [given]})
    rules = node_rules(settings, None, HOST, ())
    assert sorted(map(format_address, rules.node_port_addresses)) == node_ports.split()
    assert sorted(map(format_address, health_check_addresses(settings, rules))) == health_ports.split()
