"""`reserver status`."""

from reserver.cmd.command import DONE, NO, Args, Command
from reserver.cmd.output.terminal import Column, Screen
from reserver.daemon import status

# Without any one of these, no request is served.
_VITAL = ("database", "schema", "bus", "workers")


class Status(Command):
    """Check the database, schema, bus, workers and cleanup.

    Exits 1 if no request could be served, and 3 for a lesser fault: no live
    cleanup daemon, or a cell's own bus out of reach.
    """

    view = status.Check

    def take_action(self, args: Args) -> int:
        found = status.checks(self.settings)
        self.emit(found)
        failed = {each.check for each in found if each.status == status.FAILED}
        return 1 if failed.intersection(_VITAL) else NO if failed else DONE

    def describe(self, screen: Screen, result: list[status.Check]) -> None:
        screen.table(
            [Column("check"), Column("status", "state"), Column("detail", "prose")],
            [(each.check, each.status, each.detail) for each in result],
        )
        if advice := [(each.check, each.help) for each in result if each.help]:
            screen.heading("What to do")
            screen.fields(advice)
