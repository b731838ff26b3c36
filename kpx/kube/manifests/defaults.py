"""What an API server does to an object before it validates it, where that decides whether kpx can read it."""

import zlib
from typing import Any

_MAX_PREFIX = 58  # of a generated name, which ends in five more characters
_OBJECT_LISTS = {"ports", "ingress", "forZones", "forNodes", "taints"}
_TEXT_MAPS = {"labels", "annotations", "selector"}


def apply_defaults(kind: str, body: dict[str, Any], origin: str) -> None:
    metadata, spec = body.get("metadata"), body.get("spec")
    if isinstance(metadata, dict) and metadata.get("name") in (None, ""):
        prefix = metadata.get("generateName")
        if prefix and isinstance(prefix, str):
            metadata["name"] = f"{prefix[:_MAX_PREFIX]}{zlib.crc32(ascii(origin).encode()):08x}"[:63]
    if not isinstance(spec, dict):
        return
    if kind == "Service" and spec.get("sessionAffinity") != "ClientIP":
        spec.pop("sessionAffinityConfig", None)
    if kind == "Node" and spec.get("podCIDR"):
        listed = spec.get("podCIDRs")
        if isinstance(listed, list) and listed[:1] != [spec["podCIDR"]]:
            del spec["podCIDRs"]


def without_nulls(value: Any, field: str = "", parent: str = "") -> Any:
    """Go reads a null field as absent, and a null in a list of objects as an empty object."""
    if isinstance(value, dict) and field not in _TEXT_MAPS:
        return {name: without_nulls(child, name, field) for name, child in value.items() if child is not None}
    if isinstance(value, list):
        objects = field in _OBJECT_LISTS or (parent, field) == ("status", "addresses")
        return [{} if item is None and objects else without_nulls(item) for item in value]
    return value
