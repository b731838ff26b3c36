"""Where a one-off command gets its objects: manifest files, or else the cluster."""

from collections.abc import Callable, Sequence

import click

from kpx.config.settings import Settings
from kpx.kube.objects import Snapshot

files_option = click.option(
    "-f",
    "--filename",
    "files",
    multiple=True,
    metavar="FILE|DIR|-",
    type=click.Path(readable=False, allow_dash=True),
    help="Read these manifests instead of a cluster. Repeatable.",
)


def read_objects(
    settings: Settings,
    files: Sequence[str],
    *,
    every_service: bool = False,
    progress: Callable[[str, int], None] | None = None,
) -> tuple[Snapshot, tuple[bytes, ...]]:
    """The objects, and the API server's targets. `every_service` also reads those that kpx does not serve."""
    if files:
        from kpx.kube.manifests import read_manifests

        return read_manifests(files, settings.node_name), ()
    from kpx.kube.client import connect
    from kpx.kube.cluster import read_cluster

    client = connect(settings.kubeconfig, settings.master)
    name = None if every_service else settings.service_proxy_name
    return read_cluster(
        client, settings.node_name, service_proxy_name=name, progress=progress
    ), client.targets()
