"""deploy/, edited as a user would edit it and rendered by kubectl."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml

from e2e.lab.api import Object
from e2e.lab.seal import ROOT


def copy_manifests(into: Path) -> Path:
    for name in ("deploy", "preflight"):
        shutil.copytree(ROOT / name, into / name)
    return into


def edit(
    deploy: Path, overlays: Sequence[str] = (), settings: Mapping[str, str] | None = None, image: str = ""
) -> None:
    """As text, so that the overlays that stay commented out are still there to be enabled."""
    file = deploy / "kustomization.yaml"
    text = file.read_text()
    for overlay in overlays:
        if f"# - overlays/{overlay} " not in text:
            raise ValueError(f"{file} does not offer the overlay {overlay}")
        text = text.replace(f"# - overlays/{overlay} ", f"- overlays/{overlay} ")
    for name, value in (settings or {}).items():
        text = re.sub(rf" *- {name}=.*\n", "", text)
        text = text.replace("    literals:\n", f"    literals:\n      - {name}={value}\n")
    file.write_text(text)
    if image:
        name, _, tag = image.rpartition(":")
        for each in (file, deploy / "cleanup/kustomization.yaml"):
            names = f'newName: {name}\n    newTag: "{tag}"'
            each.write_text(re.sub(r"newName: .*\n *newTag: .*", names, each.read_text()))


def render(
    overlays: Sequence[str] = (),
    settings: Mapping[str, str] | None = None,
    image: str = "",
    directory: str = ".",
) -> list[Object]:
    """`directory` is relative to deploy/."""
    with tempfile.TemporaryDirectory() as scratch:
        deploy = copy_manifests(Path(scratch)) / "deploy"
        edit(deploy, overlays, settings, image)
        output = subprocess.check_output(["kubectl", "kustomize", deploy / directory], text=True)
    return list(yaml.safe_load_all(output))
