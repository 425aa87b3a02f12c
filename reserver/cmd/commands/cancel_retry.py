"""`cancel` and `retry`: of the reservations named, or of all that some selectors match."""

import abc
import datetime
from argparse import ArgumentParser
from concurrent.futures import ThreadPoolExecutor

from reserver.cmd import arguments
from reserver.cmd.command import DONE, NO, Args, Command, note
from reserver.cmd.output import details, humanize
from reserver.cmd.output.terminal import Screen
from reserver.errors import BadInput
from reserver.model.messages.results import Reservation
from reserver.model.states import GIVEN_UP

_DECIDED = ("committed", "reverting", "reverted")
_RETRIES_AT_ONCE = 8


class _Remedy(Command):
    view = Reservation
    verb: str

    def add_arguments(self, parser: ArgumentParser) -> None:
        arguments.add_id(parser, several=True, optional=True)
        group = parser.add_argument_group(
            "selectors, instead of IDs; all that are given must match"
        )
        group.add_argument("--stuck", action="store_true", help="those that are overdue")
        group.add_argument("--host", help="those with a claim on this host")
        group.add_argument(
            "--older-than",
            type=arguments.duration,
            metavar="TIME",
            help="those made longer ago than this: 90, 90s, 2m, 1h or 1d",
        )
        parser.add_argument("--dry-run", action="store_true", help="list them, and change nothing")
        parser.add_argument(
            "--reason", metavar="TEXT", help="why; the history keeps it, with your name"
        )
        arguments.add_no_wait(parser)

    @abc.abstractmethod
    def apply(self, ids: list[str]) -> list[Reservation]: ...

    def applies_to(self, one: Reservation) -> bool:
        """Whether the selectors may take this unsettled reservation."""
        return True

    def status(self, results: list[Reservation]) -> int:
        return DONE

    def take_action(self, args: Args) -> int:
        # --project only narrows: a script whose $id is empty must not take a whole project.
        selects = args.stuck or args.host is not None or args.older_than is not None
        if selects == bool(args.ids):
            both = ", not both" if selects else ""
            raise BadInput(f"{self.verb} takes IDs, or --stuck, --host or --older-than{both}")
        # Look all of them up first, so that a mistyped one changes nothing.
        named = [self.client.show(each, project=args.project) for each in args.ids]
        results = named or self._selected(args)
        if not args.dry_run:
            self.note_if_slow("a host")
            results = self.apply([each.id for each in results])
        if selects:
            self.emit(results)
        else:
            self.emit_each(results)
        if not results:
            note(f"Nothing to {self.verb}: no reservation matches.")
        elif args.dry_run:
            count = humanize.counted(sum(map(self.applies_to, results)), "reservation")
            note(f"Would {self.verb} {count}. Nothing was changed.")
        return self.status(results)

    def describe(self, screen: Screen, result: Reservation | list[Reservation]) -> None:
        found = result if isinstance(result, list) else [result]
        if self.args.ids:
            for one in found:
                details.reservation(screen, one)
        else:
            details.reservations(screen, found)

    def _selected(self, args: Args) -> list[Reservation]:
        now = datetime.datetime.now(datetime.UTC)

        def old(one: Reservation) -> bool:
            age = now - datetime.datetime.fromisoformat(one.created_at)
            return not args.older_than or age.total_seconds() >= args.older_than

        found = self.client.list(
            stuck=args.stuck, unsettled=True, host=args.host, project=args.project
        )
        return [one for one in found if old(one) and self.applies_to(one)]


class Cancel(_Remedy):
    """Give holds up: those named, or all that match.

    Exits 3 if one is already committed; `reserver instance release` removes
    its instances. Selectors take only what can still be cancelled.

      reserver cancel web-1
      reserver cancel --host node-01 --older-than 10m --dry-run
    """

    verb = "cancel"

    def applies_to(self, one: Reservation) -> bool:
        # One that tried the host and went on to another is no longer that host's.
        there = [claim.state for claim in one.claims if claim.host == self.args.host]
        left = bool(there) and all(state in GIVEN_UP for state in there)
        return one.state not in _DECIDED and not left

    def apply(self, ids: list[str]) -> list[Reservation]:
        wait, reason = self.args.wait, self.args.reason
        if wait and len(ids) > 1:
            # Start them all before waiting for any, so that they run side by side.
            for each in ids:
                self.client.cancel(each, wait=False, reason=reason)
        return [self.client.cancel(each, wait=wait, reason=reason) for each in ids]

    def status(self, results: list[Reservation]) -> int:
        if late := [one.key or one.id for one in results if one.state == "committed"]:
            note(f"Already committed: {', '.join(late)}. Use reserver instance release.")
        return NO if late else DONE


class Retry(_Remedy):
    """Take the next automatic step of reservations now.

    Use it once the fault that `reserver show` names is mended, instead of
    waiting for the next try. Selectors take only what has not settled.

      reserver retry --stuck --host node-01 --reason "switch replaced"
    """

    verb = "retry"

    def apply(self, ids: list[str]) -> list[Reservation]:
        def retry(id: str) -> Reservation:
            return self.client.retry(id, wait=self.args.wait, reason=self.args.reason)

        if len(ids) == 1:
            return [retry(ids[0])]
        # Each may wait some seconds for a host, and asking twice would be in the history twice.
        with ThreadPoolExecutor(_RETRIES_AT_ONCE) as pool:
            return list(pool.map(retry, ids))
