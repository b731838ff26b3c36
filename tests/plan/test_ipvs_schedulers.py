import pytest
from msgspec.structs import replace

from kpx.config.settings import Settings
from kpx.plan.node import Host, node_view
from kpx.plan.service import plan_service
from tests.plan.test_service import WEB, part, pod


@pytest.mark.parametrize(
    ("scheduler", "weight", "module"),
    [
        (None, None, None),
        ("least-connections", None, "ip_vs_lc"),
        (None, "10", "ip_vs_wrr"),
        ("least-connections", "10", None),
        ("maglev", "10", None),
    ],
)
def test_a_service_that_needs_a_missing_module_gets_a_finding_that_names_it(scheduler, weight, module):
    node = node_view(
        Settings("n1", mode="ipvs"), None, Host(missing_schedulers=frozenset({"lc", "wrr", "mh"}))
    )
    slices = [part(pod(1)), part(pod(2), name="shop/web-2", weight=weight)]
    findings = plan_service(replace(WEB, scheduler=scheduler), slices, node).findings
    expected = [("scheduler-module-missing", True)] * bool(module)
    assert [(finding.code, f"module {module} " in finding.fix) for finding in findings] == expected
