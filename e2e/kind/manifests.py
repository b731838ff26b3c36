"""deploy/, edited as a user would edit it and rendered by kubectl."""

import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml

from e2e.lab.api import Object
from e2e.lab.seal import ROOT


def render(
    overlays: Sequence[str] = (),
    settings: Mapping[str, str] | None = None,
    image: str = "",
    directory: str = ".",
) -> list[Object]:
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(shutil.copytree(ROOT / "deploy", f"{scratch}/deploy"), directory, "kustomization.yaml")
        text = file.read_text()
        for overlay in overlays:
            if f"# - overlays/{overlay} " not in text:
                raise ValueError(f"{directory}/kustomization.yaml does not offer the overlay {overlay}")
            text = text.replace(f"# - overlays/{overlay} ", f"- overlays/{overlay} ")
        kustomization = yaml.safe_load(text)
        if settings:
            (generator,) = kustomization["configMapGenerator"]
            literals = dict(literal.split("=", 1) for literal in generator["literals"]) | dict(settings)
            generator["literals"] = [f"{name}={value}" for name, value in literals.items()]
        if image:
            name, _, tag = image.rpartition(":")
            kustomization["images"][0] |= {"newName": name, "newTag": tag}
        file.write_text(yaml.safe_dump(kustomization))
        output = subprocess.check_output(["kubectl", "kustomize", file.parent], text=True)
    return list(yaml.safe_load_all(output))
