"""The commands that act on a whole installation."""

import contextlib
from argparse import ArgumentParser

from reserver.cmd.command import DONE, NO, Args, Command
from reserver.cmd.output.terminal import Column, Screen
from reserver.model.messages import results

_MOST_HINTS = 5


class Demo(Command):
    """Show Reserver at work on a throwaway ledger.

    It needs no server, and touches neither your settings nor your ledger.
    """

    formats = ()

    def take_action(self, args: Args) -> int | None:
        from reserver.cmd.commands.demo import run

        return run()


class Audit(Command):
    """Check the ledger's counters against its claims and hosts.

    Changes nothing without --fix. Exits 3 if it finds anything that it did not mend.
    """

    view = results.Audit
    formats = ("table", "json", "yaml")

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--fix", action="store_true", help="mend what is safe to mend")

    def take_action(self, args: Args) -> int:
        result = self.client.audit(fix=args.fix)
        self.emit(result)
        return DONE if all(each.fixed for each in result.findings) else NO

    def describe(self, screen: Screen, result: results.Audit) -> None:
        screen.table(
            [Column("kind"), Column("subject"), Column("detail", "prose")],
            [
                (each.kind, each.subject, each.detail + "; now mended" * each.fixed)
                for each in result.findings
            ],
        )
        if not result.findings:
            screen.say("The audit found nothing wrong.")
        commands = list(dict.fromkeys(each.help for each in result.findings if each.help))
        for command in commands[:_MOST_HINTS]:
            screen.say(f"Next: {command}")


class Upgraded(results.View, frozen=True):
    before: str | None
    after: str


class Upgrade(Command):
    """Create the ledger's tables, or bring them up to date.

    It goes straight to [database] connection, and is safe to run again.
    """

    view = Upgraded

    def take_action(self, args: Args) -> None:
        from reserver.ledger import migrate

        self.emit(Upgraded(*migrate.upgrade(self.settings.ledger_url)))

    def describe(self, screen: Screen, result: Upgraded) -> None:
        if result.before is None:
            screen.say(f"Created the ledger at revision {result.after}.")
        elif result.before == result.after:
            screen.say(f"The ledger is up to date, at revision {result.after}.")
        else:
            screen.say(f"Upgraded the ledger from revision {result.before} to {result.after}.")


class Restored(Command):
    """Make a ledger that was restored from a backup safe to use.

    Run it before any daemon starts. No hold expires, and no order is sent,
    until the host concerned has reported and agrees. `reserver audit` lists
    the rest.
    """

    view = results.Restored

    def take_action(self, args: Args) -> None:
        from reserver.worker.hosts.restore import restored
        from reserver.worker.service import open_ledger

        with contextlib.closing(open_ledger(self.settings)) as ledger:
            result = restored(ledger)
        if self.settings.transport_url is None:
            self.client.audit()  # embedded hosts report only when asked
        self.emit(result)

    def describe(self, screen: Screen, result: results.Restored) -> None:
        screen.say(
            f"{result.claims:,} claims, in a fleet of {result.hosts:,}, wait for their hosts."
        )
        if result.fenced:
            screen.say(
                f"The backup's fences may be out of date. Fence again, or unfence: "
                f"{', '.join(result.fenced)}"
            )
        first = "Start the daemons, then run" if self.settings.transport_url else "Now run"
        screen.say(f"{first}: reserver audit")
