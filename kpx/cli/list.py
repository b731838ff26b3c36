"""`kpx list`."""

from collections.abc import Sequence

import click

from kpx.cli import output as out
from kpx.cli.options import MORE_FLAGS, with_settings
from kpx.cli.readonly import find_inputs, namespace_option, output_option, read, read_only_command
from kpx.cli.sources import files_option
from kpx.config.settings import Settings
from kpx.diagnose.report import Listing
from kpx.text import some


@click.command("list", epilog=MORE_FLAGS)
@files_option
@namespace_option
@output_option
@with_settings(brief=True)
def command(settings: Settings, files: Sequence[str], namespace: str | None, output: str) -> None:
    """List each Service's frontends, their endpoints and their state.

    \b
    Examples:
      kpx list -n shop
      kpx list -f manifests/ -o json
    """
    from kpx.diagnose.listing import listing

    with read_only_command():
        desired = read(find_inputs(settings, files), namespace)
    out.show(listing(desired, namespace), output, _print)


def _print(report: Listing) -> None:
    rows = [
        (
            r.service,
            r.port_name or "-",
            r.kind,
            str(r.destination),
            out.status(r.state),
            some(r.endpoints, 3) or "-",
        )
        for r in report.frontends
    ]
    if rows:
        out.table(rows, ("SERVICE", "PORT", "KIND", "FRONTEND", "STATE", "ENDPOINTS"))
    if rows and report.skipped:
        out.line()
    if report.skipped:
        out.table([(skipped.service, skipped.reason) for skipped in report.skipped], ("SKIPPED", "BECAUSE"))
    elif not rows:
        out.line("No Services")
