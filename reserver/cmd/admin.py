"""The commands that act on a whole installation."""

from reserver.cmd.command import DONE, NO, Args, Command
from reserver.cmd.screen import Column, Screen
from reserver.model import views


class Demo(Command):
    """Show Reserver at work on a throwaway ledger.

    It needs no server, and touches neither your settings nor your ledger.
    """

    formats = ()

    def take_action(self, args: Args) -> int | None:
        from reserver.cmd import demo

        return demo.run()


class Audit(Command):
    """Check the ledger's counters against its claims and hosts.

    Changes nothing. Exits 3 if it finds anything.
    """

    view = views.Audit
    formats = ("table", "json", "yaml")

    def take_action(self, args: Args) -> int:
        result = self.client.audit()
        self.emit(result)
        return NO if result.findings else DONE

    def describe(self, screen: Screen, result: views.Audit) -> None:
        screen.table(
            [Column("kind"), Column("subject"), Column("detail", "prose")],
            [(each.kind, each.subject, each.detail) for each in result.findings],
        )
        if not result.findings:
            screen.say("The audit found nothing wrong.")


class Upgraded(views.View, frozen=True):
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
