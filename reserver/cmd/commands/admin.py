"""The commands that act on a whole installation."""

import contextlib
from argparse import ArgumentParser

from reserver.cmd.command import EXIT_NO, EXIT_OK, Args, Command
from reserver.cmd.output.terminal import TextOutput
from reserver.daemon import status
from reserver.model.messages import results

_MAX_HINTS = 5
# If any of these checks fails, no request can be served.
_ESSENTIAL_CHECKS = ("database", "schema", "bus", "workers")


class Demo(Command):
    """Show Reserver at work on a throwaway ledger.

    It needs no server, and touches neither your settings nor your ledger.
    """

    formats = ()

    def take_action(self, args: Args) -> None:
        # The demo is slow to import, and --help imports every command's module.
        from reserver.cmd.commands.demo import run

        run()


class Status(Command):
    """Check the database, schema, bus, workers and cleanup.

    Exits 1 if no request could be served, and 3 if no cleanup daemon is
    running or a cell's own bus cannot be reached.
    """

    view = status.Check

    def take_action(self, args: Args) -> int:
        found = status.checks(self.settings)
        self.emit(found)
        failed = {each.check for each in found if each.status == status.FAILED}
        return 1 if failed.intersection(_ESSENTIAL_CHECKS) else EXIT_NO if failed else EXIT_OK

    def describe(self, out: TextOutput, result: list[status.Check]) -> None:
        rows = [{"check": c.check, "status": c.status, "detail": c.detail} for c in result]
        out.table(rows, wrap=["detail"])
        if advice := {each.check: each.help for each in result if each.help}:
            out.heading("What to do")
            out.fields(advice)


class Audit(Command):
    """Check the ledger's counters against its claims and hosts.

    With [nova] set, it also asks Nova which allocations have leaked or are
    missing. Changes nothing without --fix. Exits 3 if it finds a problem that
    it did not repair.
    """

    view = results.Audit
    formats = ("table", "json", "yaml")

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--fix", action="store_true", help="repair what is safe to repair")

    def take_action(self, args: Args) -> int:
        result = self.client.audit(fix=args.fix)
        self.emit(result)
        return EXIT_OK if all(each.fixed for each in result.findings) else EXIT_NO

    def describe(self, out: TextOutput, result: results.Audit) -> None:
        rows = [
            {"kind": f.kind, "subject": f.subject, "detail": f.detail + "; now repaired" * f.fixed}
            for f in result.findings
        ]
        out.table(rows, wrap=["detail"])
        if not result.findings:
            out.paragraph("The audit found nothing wrong.")
        commands = list(dict.fromkeys(each.help for each in result.findings if each.help))
        for command in commands[:_MAX_HINTS]:
            out.paragraph(f"What to do: {command}")


class Upgraded(results.View, frozen=True):
    before: str | None
    after: str


class Upgrade(Command):
    """Create the ledger's tables, or bring them up to date.

    It connects directly to the database that [database] connection names, and
    is safe to run again.
    """

    view = Upgraded

    def take_action(self, args: Args) -> None:
        from reserver.ledger import migrate

        self.emit(Upgraded(*migrate.upgrade(self.settings.ledger_url)))

    def describe(self, out: TextOutput, result: Upgraded) -> None:
        if result.before is None:
            out.paragraph(f"Created the ledger at revision {result.after}.")
        elif result.before == result.after:
            out.paragraph(f"The ledger is up to date, at revision {result.after}.")
        else:
            out.paragraph(f"Upgraded the ledger from revision {result.before} to {result.after}.")


class Restored(Command):
    """Make a ledger that was restored from a backup safe to use.

    Run it before any daemon starts. No hold expires, and no order is sent,
    until its host has reported and agrees with the ledger. `reserver audit`
    lists the disagreements.
    """

    view = results.Restored

    def take_action(self, args: Args) -> None:
        from reserver.worker.hosts.restore import restored
        from reserver.worker.service import open_ledger

        with contextlib.closing(open_ledger(self.settings)) as ledger:
            result = restored(ledger)
        if self.settings.transport_url is None and result.hosts > result.external:
            self.client.audit()  # embedded hosts report only when asked
        self.emit(result)

    def describe(self, out: TextOutput, result: results.Restored) -> None:
        out.paragraph(
            f"Claims in quarantine until their hosts report: {result.claims:,}. "
            f"Hosts in the fleet: {result.hosts:,}."
        )
        if result.fenced:
            out.paragraph(
                "These hosts were fenced in the backup, but may have been switched on since. "
                f"Fence or unfence each of them: {', '.join(result.fenced)}"
            )
        if result.external:
            out.paragraph(
                f"External hosts, which make no report: {result.external:,}. The ledger lacks what "
                "Nova has done there since the backup. Keep nova-scheduler stopped until you have "
                "run `nova-manage placement heal_allocations`, and `reserver audit --fix` with "
                "[nova] set."
            )
        first = "Start the daemons, then run" if self.settings.transport_url else "Now run"
        out.paragraph(f"{first}: reserver audit")
