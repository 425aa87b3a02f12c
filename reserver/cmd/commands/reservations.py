"""The commands that make, drive and show reservations."""

import abc
from argparse import ArgumentParser

from reserver.cmd import arguments
from reserver.cmd.command import DONE, NO, Args, Command, note
from reserver.cmd.output import details
from reserver.cmd.output.terminal import Screen
from reserver.model.messages.results import Reservation

_GIVEN_UP = ("reverting", "reverted")


def status(results: list[Reservation], *, waited: bool = False) -> int:
    """The exit status. If the command `waited`, each must be at its goal, and a move arrive."""
    refused = any(one.state in _GIVEN_UP for one in results)
    failed = any(each.state == "failed" for one in results for each in one.instances)
    return NO if refused or failed or (waited and any(map(_fell_short, results))) else DONE


def _fell_short(one: Reservation) -> bool:
    unanswered = one.kind != "boot" and any(claim.state == "starting" for claim in one.claims)
    disputed = one.expires_at is not None and one.state != one.goal
    return unanswered or disputed or bool(details.turned_back(one))


class _Reserving(Command):
    view = Reservation

    def describe(self, screen: Screen, result: Reservation | list[Reservation]) -> None:
        for one in result if isinstance(result, list) else [result]:
            details.reservation(screen, one)


class _Asking(_Reserving):
    def add_arguments(self, parser: ArgumentParser) -> None:
        arguments.add_request(parser)
        arguments.add_no_wait(parser)


class Boot(_Asking):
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
        return status([result], waited=args.wait)


class Reserve(_Asking):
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
        return status([result])


class _Driving(_Reserving):
    def add_arguments(self, parser: ArgumentParser) -> None:
        arguments.add_id(parser, several=True)
        arguments.add_no_wait(parser)

    @abc.abstractmethod
    def step(self, id: str, wait: bool) -> Reservation: ...

    def take_action(self, args: Args) -> int:
        # Look all of them up first, so that a mistyped one changes nothing.
        ids = [self.client.show(each, project=args.project).id for each in args.ids]
        self.note_if_slow("a host")
        if args.wait and len(ids) > 1:
            # Start them all before waiting for any, so that they run side by side.
            for each in ids:
                self.step(each, False)
        results = [self.step(each, args.wait) for each in ids]
        self.emit_each(results)
        if late := [one.key or one.id for one in results if one.state in _GIVEN_UP]:
            note(f"Reverted: {', '.join(late)}.")
        else:
            self.note_if_simulated()
        return status(results, waited=args.wait)


class Confirm(_Driving):
    """Have the hosts prepare the guests, without running them.

    A host that refuses is replaced by another. Exits 3 if a reservation is
    reverted.
    """

    def step(self, id: str, wait: bool) -> Reservation:
        return self.client.confirm(id, wait=wait)


class Commit(_Driving):
    """Make holds final and start their guests.

    Confirms first where that is still to do. Exits 3 if a hold has expired or
    was cancelled, or a guest fails to start.
    """

    def step(self, id: str, wait: bool) -> Reservation:
        return self.client.commit(id, wait=wait)


class Extend(_Reserving):
    """Move a hold's deadline, counting from now.

    Exits 3 if the reservation has already ended.

      reserver extend web-1 --ttl 10m
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        arguments.add_id(parser)
        parser.add_argument(
            "--ttl",
            required=True,
            type=arguments.duration,
            metavar="TIME",
            help="the time left from now: 90, 90s, 2m, 1h or 1d",
        )

    def take_action(self, args: Args) -> int:
        result = self.client.extend(args.id, args.ttl, project=args.project)
        self.emit(result)
        if result.state in ("committed", *_GIVEN_UP):
            note(f"Not extended: it is already {result.state}.")
            return NO
        return DONE


class Show(Command):
    """Show a reservation, what it waits for, and its timeline.

    For one that has not settled, it says since when, who owns it, the last
    error, what happens next by itself, and the command that would help.
    """

    view = Reservation

    def add_arguments(self, parser: ArgumentParser) -> None:
        arguments.add_id(parser)

    def take_action(self, args: Args) -> None:
        self.emit(self.client.show(args.id, project=args.project))

    def describe(self, screen: Screen, result: Reservation) -> None:
        details.reservation(screen, result)
        names = {each.id: each.name for each in result.instances}
        others = {claim.instance for claim in result.claims} - names.keys()
        details.story(screen, result, self.instance_names(others) | names)


class List(Command):
    """List reservations, oldest first, ended ones included.

    With --stuck, it says of each what it waits for and what would help.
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
        parser.add_argument("--project", help="only this project's")

    def take_action(self, args: Args) -> None:
        filters = {name: getattr(args, name) for name in ("state", "host", "cell", "project")}
        found = self.client.list(stuck=args.stuck, **filters)
        self.emit(found)
        if found:
            return
        if any(value is not None for value in filters.values()):
            note(f"No {'stuck ' if args.stuck else ''}reservation matches.")
        elif args.stuck:
            note("Nothing is stuck.")
        else:
            note("No reservations yet. Make one with: reserver boot --resource VCPU=1")

    def describe(self, screen: Screen, result: list[Reservation]) -> None:
        (details.stuck if self.args.stuck else details.reservations)(screen, result)
