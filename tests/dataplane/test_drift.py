"""When the audit is repeated. Its differences are injected here; e2e has real ones."""

from concurrent.futures import wait
from types import SimpleNamespace

from kpx.dataplane.interface import Difference
from kpx.dataplane.nftables.drift import Drift
from kpx.frontend import Key, NodeRules
from kpx.net import TCP

WEB, DNS = (Key(bytes((10, 96, 0, n)), TCP, 80) for n in (1, 2))


def audits(*rounds):
    """Each round is the key that differs and the key that is updated meanwhile. Ends at the first drift."""
    keys, kernel = [differs for differs, _ in rounds], SimpleNamespace(foreign_commits=lambda: 1)
    writer = SimpleNamespace(rules=NodeRules(families=()), generation=SimpleNamespace(placed={}))
    drift = Drift(kernel, writer, lambda *_: [], 0, 0)
    drift._read_back = lambda *_: ([Difference("changed", keys.pop(0), "a/b", ("slot 1",))], 0)
    found = drift.look()
    for _, updated in rounds:
        if found or not drift._audit:
            break
        drift.writing([updated])
        wait([drift._audit])
        found = drift.look()
    drift.close()
    return found, len(rounds) - len(keys)


def test_damage_that_an_update_hid_from_one_audit_is_found_by_the_next():
    assert audits((WEB, WEB), (WEB, DNS)) == (f"the audit found {WEB} changed", 2)


def test_updates_alone_do_not_keep_the_audits_going():
    assert audits((WEB, WEB), (DNS, DNS), (WEB, WEB)) == (None, 2)
