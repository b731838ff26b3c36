"""A real Prometheus, configured from a PodMonitor and a PrometheusRule as the operator would configure it."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import yaml

from e2e.lab.addresses import NODE, NODE_NAME, join
from e2e.lab.api import Object
from e2e.lab.host import Host
from e2e.lab.process import Process
from e2e.lab.seal import LabError
from e2e.lab.wait import until

_ADDRESS = "127.0.0.1:9090"
_META = "__meta_kubernetes_"


def _label(name: str) -> str:
    return "pod_label_" + re.sub(r"\W", "_", name)


def _targets(daemon_set: Object) -> Iterator[Object]:
    """What Kubernetes discovery, which Debian's build lacks, would find of the node's kpx pod."""
    template = daemon_set["spec"]["template"]
    pod = {_label(name): value for name, value in template["metadata"]["labels"].items()}
    pod |= {"namespace": daemon_set["metadata"]["namespace"], "pod_name": "kpx-a", "pod_node_name": NODE_NAME}
    for container in template["spec"]["containers"]:
        for port in container["ports"]:
            labels = pod | {"pod_container_name": container["name"], "pod_container_port_name": port["name"]}
            yield {
                "targets": [join(NODE, port["containerPort"])],
                "labels": {_META + name: value for name, value in labels.items()},
            }


def _scrape_config(monitor: Object, daemon_set: Object) -> Object:
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    kept = {_label(name): value for name, value in monitor["spec"]["selector"]["matchLabels"].items()}
    kept |= {"namespace": monitor["metadata"]["namespace"], "pod_container_port_name": endpoint["port"]}
    added = {"namespace": "namespace", "container": "pod_container_name", "pod": "pod_name"}
    return {
        "job_name": "podMonitor",
        "static_configs": list(_targets(daemon_set)),
        "relabel_configs": [
            *({"action": "keep", "source_labels": [_META + name], "regex": kept[name]} for name in kept),
            *({"target_label": name, "source_labels": [_META + added[name]]} for name in added),
            *(
                {key.replace("Label", "_label"): value for key, value in rule.items()}
                for rule in endpoint["relabelings"]
            ),
        ],
    }


class Prometheus:
    def __init__(self, host: Host, directory: Path, deployed: Mapping[str, Object]) -> None:
        """`deployed` holds the rendered objects by kind."""
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": ["rules.yaml"],
            "scrape_configs": [_scrape_config(deployed["PodMonitor"], deployed["DaemonSet"])],
        }
        (directory / "rules.yaml").write_text(yaml.safe_dump(deployed["PrometheusRule"]["spec"]))
        (directory / "prometheus.yaml").write_text(yaml.safe_dump(config))
        argv = [
            "prometheus",
            f"--config.file={directory}/prometheus.yaml",
            f"--storage.tsdb.path={directory}/data",
            f"--web.listen-address={_ADDRESS}",
        ]
        self._host = host
        self.process = Process(host, argv, directory / "log")
        until(self._is_ready, "Prometheus to start", 60)

    def query(self, expression: str) -> list[tuple[dict[str, str], float]]:
        """Each series's labels and present value."""
        found = self._get("query?" + urlencode({"query": expression}))["result"]
        return [(series["metric"], float(series["value"][1])) for series in found]

    def alerts(self) -> list[Object]:
        """Those that are pending or firing."""
        return list(self._get("alerts")["alerts"])

    def _get(self, path: str) -> Any:
        reply = self._host.get(_ADDRESS, f"/api/v1/{path}", 30)
        if reply is None or reply.status != 200:
            raise LabError(f"Prometheus did not answer {path}: {reply}")
        return json.loads(reply.text)["data"]

    def _is_ready(self) -> bool:
        self.process.require_running()
        reply = self._host.get(_ADDRESS, "/-/ready")
        return reply is not None and reply.status == 200
