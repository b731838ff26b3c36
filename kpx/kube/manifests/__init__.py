"""Objects from YAML and JSON files, as a cluster would hold them."""

from kpx.kube.manifests.read import read_manifests

__all__ = ["read_manifests"]
