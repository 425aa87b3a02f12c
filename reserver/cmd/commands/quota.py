"""The `quota` commands."""

import re
from argparse import ArgumentParser, ArgumentTypeError

from reserver.cmd import arguments
from reserver.cmd.command import Args, Command, print_note
from reserver.cmd.output.terminal import TextOutput
from reserver.model import validation
from reserver.model.messages.results import Quota
from reserver.model.specs.request import DEFAULT_PROJECT


class _QuotaCommand(Command):
    view = Quota

    def describe(self, out: TextOutput, result: Quota) -> None:
        rows = []
        for resource in sorted({*result.limits, *result.used}):
            used, limit = result.used.get(resource, 0), result.limits.get(resource)
            row = {"class": resource, "used": str(used), "limit": "unlimited", "free": ""}
            if limit is not None:
                free = str(limit - used) if used <= limit else f"0 ({used - limit} over)"
                row |= {"limit": str(limit), "free": free}
            rows.append(row)
        out.table(rows, f"Project {result.project}")
        if not rows:
            out.paragraph(f"Project {result.project} has no limits, and uses nothing.")


class Set(_QuotaCommand):
    """Limit what a project may use, including its holds.

    Limits that you do not name are unchanged. A limit below the current usage
    blocks new claims, and leaves existing instances alone.

      reserver quota set vision VCPU=64 INSTANCES=10 VGPU=unlimited
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("project", metavar="PROJECT", help="the project's name")
        parser.add_argument(
            "limits",
            nargs="+",
            type=_limit,
            metavar="CLASS=N",
            help="a resource class or INSTANCES, and its limit; unlimited or -1 removes the limit",
        )

    def take_action(self, args: Args) -> None:
        quota = self.client.quota_set(args.project, arguments.by_name(args.limits, "CLASS=N"))
        for warning in quota.warnings:
            print_note(f"Warning: {warning}.")
        self.emit(quota)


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


def _limit(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"([^=]+)=(?:([0-9]{1,100})|-1|(?i:unlimited))", text)
    if not match:
        raise ArgumentTypeError(
            f"expected a limit such as VCPU=64 or VCPU=unlimited, got {validation.quoted(text)}"
        )
    return match[1], int(match[2] or -1)
