"""`cancel` and `retry`, which act on reservations chosen by ID or by selectors."""

import abc
import functools
from argparse import ArgumentParser
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

from reserver.cmd import arguments
from reserver.cmd.command import EXIT_NO, EXIT_OK, Args, Command, print_note
from reserver.cmd.commands.reservations import REVERT_STATES, call_for_each
from reserver.cmd.output import details, humanize
from reserver.cmd.output.terminal import TextOutput
from reserver.errors import BadInput
from reserver.model.kinds import MOVING
from reserver.model.messages.results import CONFLICT, Reservation
from reserver.model.states import GIVEN_UP
from reserver.model.text import list_names

_PARALLEL_RETRIES = 8


class _SelectorCommand(Command):
    view = Reservation
    verb: str

    def add_arguments(self, parser: ArgumentParser) -> None:
        arguments.add_id(parser, "*")
        group = parser.add_argument_group(
            "selectors (instead of IDs; a reservation must match all)"
        )
        group.add_argument("--stuck", action="store_true", help="those that are overdue")
        group.add_argument("--host", help="those with a claim on this host")
        arguments.add_duration(group, "--older-than", "those made longer ago than this")
        parser.add_argument("--dry-run", action="store_true", help="list them, and change nothing")
        parser.add_argument("--reason", metavar="TEXT", help="saved in the history, with your name")
        arguments.add_no_wait(parser)

    @abc.abstractmethod
    def apply(self, ids: list[str]) -> list[Reservation]: ...

    def applies_to(self, reservation: Reservation) -> bool:
        """Return whether the selectors may choose this reservation."""
        return True

    def exit_status(self, results: list[Reservation]) -> int:
        return EXIT_OK

    def take_action(self, args: Args) -> int:
        # --project is not a selector, or a script with an empty $id would act on a whole project.
        has_selectors = args.stuck or args.host is not None or args.older_than is not None
        if has_selectors == bool(args.ids):
            both = ", not both" if has_selectors else ""
            raise BadInput(f"{self.verb} takes IDs, or --stuck, --host or --older-than{both}")
        results = self.look_up(args.ids) or self._select(args)
        if not args.dry_run:
            self.note_if_slow("a host")
            results = self.apply([each.id for each in results])
        none_match = f"Nothing to {self.verb}: no reservation matches."
        if not results:
            none_match = self.unknown_host(args.host) or none_match
        self.emit(results, if_empty=none_match, unwrap=not has_selectors)
        if results and args.dry_run:
            count = humanize.plural(sum(map(self.applies_to, results)), "reservation")
            print_note(f"Would {self.verb} {count}. Nothing was changed.")
        return self.exit_status(results)

    def describe(self, out: TextOutput, result: list[Reservation]) -> None:
        if self.args.ids:
            for reservation in result:
                details.show_reservation(out, reservation)
        else:
            details.list_reservations(out, result)

    def _select(self, args: Args) -> list[Reservation]:
        found = self.client.list(
            stuck=args.stuck, unsettled=True, host=args.host, project=args.project
        )
        found = [each for each in found if self.applies_to(each)]
        if found and args.older_than:
            # The ledger's clock, because this machine's may be wrong.
            now = datetime.fromisoformat(self.client.overview().at)
            ages = {each.id: now - datetime.fromisoformat(each.created_at) for each in found}
            found = [each for each in found if ages[each.id].total_seconds() >= args.older_than]
        disputed = [
            each.id for each in found if each.waiting and each.waiting.waits_for == CONFLICT
        ]
        if disputed:
            print_note(
                "These are left out, because a host's report contradicts the restored ledger: "
                f"{list_names(disputed)}. See reserver audit, and decide on each by its id."
            )
        return [each for each in found if each.id not in disputed]


class Cancel(_SelectorCommand):
    """Cancel holds, chosen by ID or by selectors.

    Exits 3 if one is already committed; `reserver instance release` removes
    its instances. Selectors match only holds that can still be cancelled.

      reserver cancel web-1
      reserver cancel --host node-01 --older-than 10m --dry-run
    """

    verb = "cancel"

    def applies_to(self, reservation: Reservation) -> bool:
        # A reservation that tried the host and went on to another no longer matches --host.
        states = [claim.state for claim in reservation.claims if claim.host == self.args.host]
        left_host = bool(states) and all(state in GIVEN_UP for state in states)
        return reservation.state not in ("committed", *REVERT_STATES) and not left_host

    def apply(self, ids: list[str]) -> list[Reservation]:
        cancel = functools.partial(self.client.cancel, reason=self.args.reason)
        return call_for_each(cancel, ids, self.args.wait)

    def exit_status(self, results: list[Reservation]) -> int:
        committed = [each for each in results if each.state == "committed"]
        if boots := ", ".join(each.key or each.id for each in committed if each.kind not in MOVING):
            print_note(f"Already committed: {boots}. Use reserver instance release instead.")
        if moves := ", ".join(each.id for each in committed if each.kind in MOVING):
            print_note(
                f"Already committed: {moves}. To undo it, move or resize the instance again."
            )
        return EXIT_NO if committed else EXIT_OK


class Retry(_SelectorCommand):
    """Take the next automatic step of reservations now.

    Use it after you repair the fault that `reserver show` reports, instead of
    waiting for the next attempt. Selectors match only unfinished reservations.

      reserver retry --stuck --host node-01 --reason "switch replaced"
    """

    verb = "retry"

    def apply(self, ids: list[str]) -> list[Reservation]:
        retry = functools.partial(self.client.retry, wait=self.args.wait, reason=self.args.reason)
        if len(ids) == 1:
            return [retry(ids[0])]
        # Each retry may wait for a host. call_for_each would put it in the history twice.
        with ThreadPoolExecutor(_PARALLEL_RETRIES) as pool:
            return list(pool.map(retry, ids))
