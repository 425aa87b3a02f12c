"""What projects may use and have used: the `quota` commands, and `usage`."""

import re
import sys
from argparse import ArgumentParser, ArgumentTypeError

from reserver.cmd import arguments
from reserver.cmd.command import Args, Command, print_note
from reserver.cmd.output import formats
from reserver.cmd.output.terminal import Row, TextOutput
from reserver.errors import BadInput
from reserver.model import validation
from reserver.model.messages import time_results
from reserver.model.messages.results import Quota
from reserver.model.specs.request import DEFAULT_PROJECT


class _QuotaCommand(Command):
    view = Quota

    def describe(self, out: TextOutput, result: Quota) -> None:
        rows = _rows(result)
        out.table(rows, f"Project {result.project}")
        if not rows:
            out.paragraph(f"Project {result.project} has no limits, and uses nothing.")


class Set(_QuotaCommand):
    """Limit what a project may use, including its holds.

    Limits that you do not name are unchanged. A limit below the current usage
    blocks new claims, and leaves existing instances alone.

      reserver quota set vision VCPU=64 INSTANCES=10 VGPU=unlimited
      reserver quota set --default VCPU=16
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.usage = "%(prog)s (PROJECT | --default) CLASS=N [CLASS=N ...] [options]"
        parser.add_argument("project", metavar="PROJECT", help="the project's name")
        parser.add_argument(
            "--default",
            action="store_true",
            help="limit every project that has no limit of its own for that class",
        )
        arguments.add_any_number(
            parser,
            "limits",
            type=_limit,
            metavar="CLASS=N",
            help="a resource class or INSTANCES, and its limit; unlimited or -1 removes the limit",
        )

    def take_action(self, args: Args) -> None:
        project, limits = args.project, args.limits
        if args.default:  # Then the first word is a limit too.
            try:
                project, limits = None, [_limit(args.project), *limits]
            except ArgumentTypeError as error:
                raise BadInput(f"--default takes limits and no project: {error}") from None
        elif not limits:
            raise BadInput("give a project or --default, and then a limit such as VCPU=64")
        named = arguments.by_name(limits, "CLASS=N")
        quota = self.client.quota_set(project, named, default=args.default)
        for warning in quota.warnings:
            print_note(f"Warning: {warning}.")
        self.emit(quota)

    def describe(self, out: TextOutput, result: Quota) -> None:
        if not self.args.default:
            super().describe(out, result)
        elif result.limits:
            rows = [{"class": name, "limit": str(n)} for name, n in sorted(result.limits.items())]
            out.table(rows, "Default quota")
        else:
            out.paragraph("The default quota has no limits.")


class List(Command):
    """List the default quota, and the projects' quotas.

    A project is listed if it uses anything or has a limit of its own.
    """

    view = Quota

    def take_action(self, args: Args) -> None:
        self.emit(self.client.quota_list(), if_empty="No project has a limit or uses anything.")

    def describe(self, out: TextOutput, result: list[Quota]) -> None:
        out.table([{"project": each.project, **row} for each in result for row in _rows(each)])


class Show(_QuotaCommand):
    """Show a project's limits and usage."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "project",
            nargs="?",
            default=DEFAULT_PROJECT,
            metavar="PROJECT",
            help=f"the project's name; the default is '{DEFAULT_PROJECT}'",
        )

    def take_action(self, args: Args) -> None:
        self.emit(self.client.quota_show(args.project))


class Usage(Command):
    """Add up the hours of each resource that projects used.

    An instance with 4 VCPUs that has its room for 2 hours counts 8. Archived
    instances count too. In CSV, each class also has a column of its own.

      reserver usage --from 2027-01-01 --to 2027-02-01 -f csv
    """

    view = time_results.Usage

    def add_arguments(self, parser: ArgumentParser) -> None:
        arguments.add_span(parser, "the first use", "now")
        parser.add_argument("--project", help="only this project")

    def take_action(self, args: Args) -> None:
        found = self.client.usage(project=args.project, **arguments.span_from(args))
        if args.format == "csv" and not args.column:
            sys.stdout.write(_usage_as_csv(found))
        else:
            self.emit(found, if_empty="Nothing was used in that time.")

    def describe(self, out: TextOutput, result: list[time_results.Usage]) -> None:
        # Rounding never makes a small use look like none.
        cells = [
            (each.project, resource, f"{hours:,.2f}" if hours >= 0.005 else "<0.01")
            for each in result
            for resource, hours in each.hours.items()
        ]
        width = max((len(hours) for *_, hours in cells), default=0)
        out.table([{"project": p, "class": c, "hours": h.rjust(width)} for p, c, h in cells])


def _usage_as_csv(found: list[time_results.Usage]) -> str:
    """The usual columns, and then numbers that a spreadsheet can add up."""
    fields = time_results.Usage.__struct_fields__
    classes = sorted({resource for each in found for resource in each.hours})
    rows = (
        [*(getattr(each, name) for name in fields), *(each.hours.get(c, 0) for c in classes)]
        for each in found
    )
    return formats.as_csv([[*fields, *classes], *([*map(formats.cell, row)] for row in rows)])


def _rows(quota: Quota) -> list[Row]:
    rows: list[Row] = []
    for resource in sorted({*quota.limits, *quota.used}):
        used, limit = quota.used.get(resource), quota.limits.get(resource)
        # Only the default quota has a limit without a use.
        row = {"class": resource, "used": formats.cell(used), "limit": "unlimited", "free": ""}
        if limit is not None:
            row["limit"] = f"{limit} (default)" if resource in quota.by_default else str(limit)
        if limit is not None and used is not None:
            row["free"] = str(limit - used) if used <= limit else f"0 ({used - limit} over)"
        rows.append(row)
    return rows


def _limit(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"([^=]+)=(?:([0-9]{1,100})|-1|(?i:unlimited))", text)
    if not match:
        raise ArgumentTypeError(
            f"expected a limit such as VCPU=64 or VCPU=unlimited, got {validation.quoted(text)}"
        )
    return match[1], int(match[2] or -1)
