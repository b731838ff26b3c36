"""`kpx cleanup`."""

import click

from kpx.cli.options import MORE_FLAGS, with_settings
from kpx.config.settings import Settings


@click.command("cleanup", epilog=MORE_FLAGS)
@with_settings(brief=True)
def command(settings: Settings) -> None:
    """Remove everything kpx made on this node, and nothing else.

    Services stop working here unless another proxy is running.

    \b
    Example:
      sudo kpx cleanup
    """
    clean_node(settings)


def clean_node(settings: Settings) -> None:
    from kpx.dataplane.backends import remove_all
    from kpx.dataplane.lock import node_lock

    with node_lock():
        removed = remove_all(settings)
    click.echo("\n".join(f"Removed {thing}" for thing in removed) or "Nothing to remove")
