"""`kpx doctor`."""

import sys
from collections.abc import Sequence

import click

from kpx.cli import output as out
from kpx.cli.options import MORE_FLAGS, with_settings
from kpx.cli.readonly import find_inputs, output_option, read_only_command
from kpx.config.settings import Settings
from kpx.diagnose.report import Diagnosis


@click.command("doctor", epilog=MORE_FLAGS)
@output_option
@with_settings(brief=True)
def command(settings: Settings, output: str) -> None:
    """Check that this node can run kpx, and give the remedy where it cannot.

    Changes nothing. Exits 1 if a check ends in an error.

    \b
    Examples:
      kubectl exec -n kube-system kpx-x7k2p -- kpx doctor
      sudo kpx doctor --kubeconfig /etc/kubernetes/proxy.conf --proxy-mode ipvs
    """
    from kpx.diagnose.doctor.run import diagnose

    with read_only_command():
        report = diagnose(find_inputs(settings, here=True))
    out.show(report, output, _print)
    sys.exit(1 if any(result.status == "error" for result in report.results) else 0)


def _print(report: Diagnosis) -> None:
    rows: list[Sequence[out.Cell]] = []
    for result in report.results:
        rows.append((result.check, out.status(result.status), result.detail))
        if result.remedy:
            rows.append(("", out.bold("remedy"), result.remedy))
    out.table(rows, ("CHECK", "STATUS", "DETAIL"))
