"""kpx's flags and config fields, checked against the real kube-proxy's."""

import re
import subprocess
from pathlib import Path

import pytest
import yaml
from msgspec.structs import replace

from kpx.config import load_settings
from kpx.config.table import BY_FIELD, BY_FLAG

pytestmark = pytest.mark.proxies("nftables")

KUBEADM = (Path(__file__).parents[1] / "tests/config/kubeadm.yaml").read_text()


def run(*argv):
    return subprocess.run(list(map(str, argv)), capture_output=True, text=True, check=True).stdout


def fields(section, prefix=""):
    for name, value in section.items():
        yield from fields(value, f"{prefix}{name}.") if isinstance(value, dict) else [prefix + name]


def read(path):
    # kube-proxy fills in a minimum sync period of 1s, and kpx does not.
    return replace(load_settings({"config": [str(path)]}), config_file="", config_data=b"", min_sync_period=0)


def test_kpx_has_every_flag_and_the_same_ones_stand_alone():
    flags = dict(re.findall(r"^ +(?:-\w, )?--([\w-]+)( \S)?", run("kube-proxy", "--help"), re.MULTILINE))
    assert len(flags) > 50
    assert set(flags) - set(BY_FLAG) == {"help"}
    booleans = {flag for flag, takes_value in flags.items() if not takes_value} - {"help"}
    assert booleans == {flag for flag in set(flags) & set(BY_FLAG) if not BY_FLAG[flag].type.name}


def test_kpx_has_every_field_and_the_same_defaults(tmp_path):
    run("kube-proxy", "--write-config-to", tmp_path / "defaults")
    assert set(fields(yaml.safe_load((tmp_path / "defaults").read_text()))) - set(BY_FIELD) == {
        "apiVersion",
        "kind",
    }
    assert read(tmp_path / "defaults") == load_settings({"proxy-mode": ["iptables"]})


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"bindAddress": "fd00::1"},
        {"metricsBindAddress": "0.0.0.0", "conntrack": {"maxPerCore": 0, "tcpEstablishedTimeout": "0s"}},
        {
            "mode": "ipvs",
            "ipvs": {"syncPeriod": "1m", "scheduler": "lc"},
            "iptables": {"masqueradeAll": True},
        },
        {"mode": "nftables", "nftables": {"masqueradeBit": 0}, "oomScoreAdj": 0},
    ],
    ids=range(5),
)
def test_a_file_means_what_kube_proxy_takes_it_to_mean(tmp_path, changes):
    (tmp_path / "given").write_text(yaml.safe_dump(yaml.safe_load(KUBEADM) | changes))
    run("kube-proxy", "--config", tmp_path / "given", "--write-config-to", tmp_path / "resolved")
    assert read(tmp_path / "given") == read(tmp_path / "resolved")


def test_kube_proxy_reads_the_file_that_kpx_writes(tmp_path):
    run("kpx", "run", "--proxy-mode=ipvs", "--ipvs-strict-arp", "--write-config-to", tmp_path / "ours")
    run("kube-proxy", "--config", tmp_path / "ours", "--write-config-to", tmp_path / "theirs")
    assert read(tmp_path / "theirs") == read(tmp_path / "ours")
    assert read(tmp_path / "theirs").ipvs.strict_arp
