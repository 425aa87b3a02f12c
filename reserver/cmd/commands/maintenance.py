"""The `maintenance` commands."""

from argparse import ArgumentParser
from collections.abc import Iterable
from typing import Any

from reserver.cmd import arguments
from reserver.cmd.command import Args, Command, print_note
from reserver.cmd.output import windows
from reserver.cmd.output.terminal import TextOutput
from reserver.errors import NotFound
from reserver.model.messages.time_results import Maintenance


class _MaintenanceCommand(Command):
    view = Maintenance

    def describe(self, out: TextOutput, result: Maintenance) -> None:
        windows.show_maintenance(out, result)
        self.describe_stuck(out, [result])

    def describe_stuck(self, out: TextOutput, found: Iterable[Maintenance]) -> None:
        stuck = [(each.name, left) for each in found for left in each.stuck]
        names = self.instance_names({left.instance for _, left in stuck})
        windows.list_left_running(out, stuck, names)


class Create(_MaintenanceCommand):
    """Take hosts out of service for a window of time.

    Their instances are moved away [moves] maintenance_lead before the start, and
    the hosts return at the end. Bookings that have slots there are placed again.
    Exits 3, with the reason, if one of those fits nowhere else.

      reserver maintenance create firmware --rack r7 --start +2d --for 4h
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("name", metavar="NAME", help="a name for the window")
        arguments.add_any_number(
            parser, "hosts", metavar="HOST", help="a host's name; with --rack you need give none"
        )
        parser.add_argument("--rack", action="append", help="every host in this rack; repeatable")
        arguments.add_window(parser, "when the hosts must be empty")

    def take_action(self, args: Args) -> None:
        # The call takes one rack, so the hosts of any others are named.
        rack, *others = args.rack or [None]
        result = self.client.maintenance_create(
            args.name,
            [*args.hosts, *(name for each in others for name in self._hosts_in(each))],
            rack=rack,
            start=args.start,
            end=args.end,
            duration=args.duration,
        )
        self.emit(result)

    def _hosts_in(self, rack: str) -> list[str]:
        if not (found := self.client.host_list(rack=rack)):
            raise NotFound(f"no host is in the rack {rack!r}")
        return [each.name for each in found if not each.is_pool]


class List(_MaintenanceCommand):
    """List maintenance windows, and what could not be moved."""

    def take_action(self, args: Args) -> None:
        note = "No maintenance is planned. To plan some, see: reserver maintenance create --help"
        self.emit(self.client.maintenance_list(), if_empty=note)

    def describe(self, out: TextOutput, result: Any) -> None:
        windows.list_maintenance(out, result)
        self.describe_stuck(out, result)


class Cancel(_MaintenanceCommand):
    """End a maintenance window, and return its hosts at once.

    Moves that have begun go on.
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("name", metavar="NAME", help="the window's name")

    def take_action(self, args: Args) -> None:
        result = self.client.maintenance_cancel(args.name)
        self.emit(result)
        if result.state != "cancelled":
            print_note("There was nothing to cancel, because the window has ended.")
