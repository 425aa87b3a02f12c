"""The commands that make reservations, take them through their steps, and show them."""

import abc
from argparse import ArgumentParser
from collections.abc import Callable
from typing import Any

from reserver.cmd import arguments
from reserver.cmd.command import EXIT_NO, EXIT_OK, Args, Command, in_turn, print_note
from reserver.cmd.output import details, humanize
from reserver.cmd.output.progress import progress_bar
from reserver.cmd.output.terminal import TextOutput
from reserver.importers import files
from reserver.model import validation
from reserver.model.kinds import MOVING
from reserver.model.messages.move_results import ARRIVING
from reserver.model.messages.results import Replayed, Reservation

REVERT_STATES = ("reverting", "reverted")


def exit_status(results: list[Reservation], *, waited: bool = False) -> int:
    """If the command `waited`, a reservation that has not reached its goal is also a no."""
    reverted = any(result.state in REVERT_STATES for result in results)
    failed = any(each.state == "failed" for result in results for each in result.instances)
    return (
        EXIT_NO if reverted or failed or (waited and any(map(_missed_goal, results))) else EXIT_OK
    )


def _missed_goal(result: Reservation) -> bool:
    unanswered = result.kind in MOVING and any(claim.state in ARRIVING for claim in result.claims)
    still_held = result.expires_at is not None and result.state != result.goal
    return unanswered or still_held or bool(details.rollback_reason(result))


def call_for_each(
    call: Callable[..., Reservation], ids: list[str], wait: bool
) -> list[Reservation]:
    """Start the call for every id before waiting for any, so that they run in parallel."""
    started = in_turn(lambda id: call(id, wait=wait and len(ids) == 1), ids)
    return [call(id, wait=True) for id in ids] if wait and len(ids) > 1 else started


class ReservationCommand(Command):
    """A command that prints one or more reservations in full."""

    view = Reservation

    def emit(self, result: Any, **options: Any) -> None:
        super().emit(result, **options)
        self.warn(result if isinstance(result, list) else [result])

    def describe(self, out: TextOutput, result: Reservation | list[Reservation]) -> None:
        for reservation in result if isinstance(result, list) else [result]:
            details.show_reservation(out, reservation)


class _RequestCommand(ReservationCommand):
    def add_arguments(self, parser: ArgumentParser) -> None:
        arguments.add_request(parser)
        arguments.add_no_wait(parser)


class Boot(_RequestCommand):
    """Start instances: reserve, confirm and commit in one go.

    Exits 3, with the reason, if there is no room or a guest fails to start.

      reserver boot --resource VCPU=2 --resource MEMORY_MB=4096 --name web
      reserver boot --file request.json --count 3 --anti-affinity web
    """

    def take_action(self, args: Args) -> int:
        request = arguments.request_from(args)
        self.note_if_slow("the outcome")
        result = self.client.boot(request, wait=args.wait)
        self.emit(result)
        self.note_if_simulated()
        return exit_status([result], waited=args.wait)


class Reserve(_RequestCommand):
    """Hold room until it is committed, cancelled or expires.

    Exits 3, with the reason, if there is no room.

      reserver reserve --resource VCPU=2 --key web-1 --ttl 2m
      reserver commit web-1
    """

    def take_action(self, args: Args) -> int:
        request = arguments.request_from(args)
        self.note_if_slow("the outcome")
        result = self.client.reserve(request, wait=args.wait)
        self.emit(result)
        return exit_status([result])


class _StepCommand(ReservationCommand):
    def add_arguments(self, parser: ArgumentParser) -> None:
        arguments.add_id(parser, "+")
        arguments.add_no_wait(parser)

    @abc.abstractmethod
    def step(self, id: str, wait: bool) -> Reservation: ...

    def take_action(self, args: Args) -> int:
        ids = [each.id for each in self.look_up(args.ids)]
        self.note_if_slow("a host")
        results = call_for_each(self.step, ids, args.wait)
        self.emit(results, unwrap=True)
        if reverted := [each.key or each.id for each in results if each.state in REVERT_STATES]:
            print_note(f"These reservations were reverted: {', '.join(reverted)}.")
        else:
            self.note_if_simulated()
        return exit_status(results, waited=args.wait)


class Confirm(_StepCommand):
    """Have the hosts prepare the guests, without running them.

    If a host refuses, another host is tried. For a held move that is not live,
    this stops the guest until you commit or cancel. Exits 3 if a reservation
    is reverted, or is a move that must wait for others.
    """

    def step(self, id: str, wait: bool) -> Reservation:
        return self.client.confirm(id, wait=wait)


class Commit(_StepCommand):
    """Make holds final and start their guests.

    A hold that is not confirmed yet is confirmed first. Exits 3 if a hold has
    expired or was cancelled, or if a guest fails to start.
    """

    def step(self, id: str, wait: bool) -> Reservation:
        return self.client.commit(id, wait=wait)


class Extend(ReservationCommand):
    """Set a new deadline for a hold, counting from now.

    Exits 3 if the reservation has already ended.

      reserver extend web-1 --ttl 10m
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        arguments.add_id(parser)
        arguments.add_duration(
            parser,
            "--ttl",
            "how long from now the hold lasts",
            required=True,
            type=arguments.hold_time,
        )

    def take_action(self, args: Args) -> int:
        result = self.client.extend(args.id, args.ttl, project=args.project)
        self.emit(result)
        if result.state in ("committed", *REVERT_STATES):
            print_note(f"The hold was not extended, because it is already {result.state}.")
            return EXIT_NO
        return EXIT_OK


class Show(Command):
    """Show a reservation, what it waits for, and its timeline.

    If the reservation is waiting, this also shows since when, which worker owns
    it, the last error, the next automatic step, and a command that would help.

    Given Nova's request id (req-...), it shows where the server was placed, or
    why no host was found.
    """

    view = Reservation

    def add_arguments(self, parser: ArgumentParser) -> None:
        arguments.add_id(parser)

    def take_action(self, args: Args) -> None:
        self.emit(self.client.show(args.id, project=args.project))

    def describe(self, out: TextOutput, result: Reservation) -> None:
        details.show_reservation(out, result)
        names = {each.id: each.name for each in result.instances}
        others = {claim.instance for claim in result.claims} - names.keys()
        details.show_history(out, result, self.instance_names(others) | names)


class List(Command):
    """List reservations, oldest first, including ended ones.

    With --stuck, it also shows what each one waits for and what you can do.
    """

    view = Reservation

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--stuck", action="store_true", help="only those that are overdue")
        parser.add_argument(
            "--state",
            help="only those that are pending, reserved, confirming, confirmed, committed, "
            "reverting or reverted",
        )
        parser.add_argument("--host", help="only those with a claim on this host")
        parser.add_argument("--cell", help="only those with a claim in this cell")
        parser.add_argument("--project", help="only those of this project")

    def take_action(self, args: Args) -> None:
        filters = {name: getattr(args, name) for name in ("state", "host", "cell", "project")}
        if any(value is not None for value in filters.values()):
            note = f"No {'stuck ' if args.stuck else ''}reservation matches."
        elif args.stuck:
            note = "Nothing is stuck."
        else:
            note = "No reservations yet. Make one with: reserver boot --resource VCPU=1"
        if not (found := self.client.list(stuck=args.stuck, **filters)):
            note = self.unknown_host(args.host) or self._unknown_cell(args.cell) or note
        self.emit(found, if_empty=note)

    def _unknown_cell(self, name: str | None) -> str | None:
        cells = [each.name for each in self.client.overview().cells if each.name] if name else []
        if name is None or name in cells:
            return None
        return f"No host is in the cell {name!r}{validation.suggestion(name, cells) or '.'}"

    def describe(self, out: TextOutput, result: list[Reservation]) -> None:
        (details.list_stuck if self.args.stuck else details.list_reservations)(out, result)


class Replay(Command):
    """Boot each request of a JSON Lines file, in order.

    Every line is checked before the first is sent. A rejected request does not
    stop the replay. A second replay does not boot a request with a key again.
    """

    view = Replayed

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "file", metavar="FILE", help="one request on each line, or - for standard input"
        )

    def take_action(self, args: Args) -> None:
        requests = files.read_requests(args.file)
        with progress_bar("Booting", len(requests)) as progress:
            result = self.client.replay(requests, progress=progress)
        self.emit(result)
        self.note_if_simulated()

    def describe(self, out: TextOutput, result: Replayed) -> None:
        out.paragraph(
            f"{humanize.plural(result.requests, 'request')}: "
            f"{result.committed:,} committed, {result.reverted:,} reverted."
        )
        if result.reverted:
            out.paragraph("To see which were reverted, run: reserver list --state reverted")
