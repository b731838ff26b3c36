"""`kpx check`."""

import sys
from collections.abc import Sequence
from difflib import get_close_matches
from typing import get_args

import click

from kpx.cli import output as out
from kpx.cli.options import MORE_FLAGS, with_settings
from kpx.cli.readonly import (
    find_inputs,
    namespace_options,
    output_option,
    read,
    read_only_command,
    selector_option,
)
from kpx.cli.sources import source_options
from kpx.config.settings import Settings
from kpx.diagnose.report import Check
from kpx.kube.labels import Selector
from kpx.plan.findings import Code
from kpx.text import plural


def _codes(_context: click.Context, _option: click.Parameter, values: Sequence[str]) -> set[str]:
    codes = {code.strip() for value in values for code in value.split(",")} - {""}
    for unknown in sorted(codes.difference(get_args(Code))):
        [nearest] = get_close_matches(unknown[:64].lower(), get_args(Code), 1, 0)
        raise click.BadParameter(f"no finding has the code {unknown[:64]!r}; the nearest is {nearest}")
    return codes


@click.command("check", epilog=MORE_FLAGS)
@source_options
@namespace_options
@selector_option
@click.option(
    "--ignore",
    multiple=True,
    metavar="CODE",
    callback=_codes,
    help="Leave out findings with this code. Repeatable.",
)
@output_option
@with_settings(brief=True)
def command(
    settings: Settings,
    files: Sequence[str],
    namespace: str | None,
    selector: Selector | None,
    ignore: set[str],
    output: str,
) -> None:
    """Find misconfigured Services, and say how to fix them.

    Exits 1 if a finding is an error, and 2 if the input cannot be read.

    \b
    Examples:
      kpx check -n shop
      kpx check -f manifests/ -o json
      helm template ./chart | kpx check -f -
    """
    from kpx.diagnose.check import check

    with read_only_command():
        desired = read(find_inputs(settings, files, for_findings=True), namespace)
    report = check(desired, namespace, ignore, selector)
    out.show(report, output, _print)
    sys.exit(1 if any(finding.severity == "error" for finding in report.findings) else 0)


def _print(report: Check) -> None:
    out.findings(report.findings)
    severities = [finding.severity for finding in report.findings]
    nouns = {"error": "error", "warning": "warning", "info": "notice"}
    counts = [plural(severities.count(level), noun) for level, noun in nouns.items() if level in severities]
    where = f" for node {report.context.node}" if report.context.node else ""
    out.line(f"Checked {plural(report.services, 'Service')}{where}: {', '.join(counts) or 'no findings'}")
