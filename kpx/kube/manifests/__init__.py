"""Objects from YAML and JSON files, as a cluster would hold them."""

from kpx.kube.manifests.read import BadEndpoints, inspect_manifests, read_manifests

__all__ = ["BadEndpoints", "inspect_manifests", "read_manifests"]
