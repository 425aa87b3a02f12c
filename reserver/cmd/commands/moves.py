"""The commands that move and resize instances."""

import contextlib
import shlex
from argparse import ArgumentParser
from collections.abc import Callable

from reserver.cmd import arguments
from reserver.cmd.command import DONE, NO, Args, Command, note
from reserver.cmd.commands import reservations
from reserver.cmd.output import details, humanize
from reserver.cmd.output.progress import progress_bar
from reserver.cmd.output.terminal import Column, Screen
from reserver.errors import BadInput, NotFound, ReserverError
from reserver.model import validation
from reserver.model.messages.results import Moves, Reservation

_PLACES = ("host", "aggregate", "zone", "cell")


class _Moving(Command):
    view = Moves

    def carry_out(self, move: Callable[..., Moves]) -> int:
        try:
            with progress_bar("Planning" if self.args.plan else "Moving") as progress:
                result = move(plan=self.args.plan, wait=self.args.wait, progress=progress)
        except KeyboardInterrupt:
            if not self.args.plan:
                when = "" if self.settings.transport_url else ", at the latest on the next command"
                note(f"The moves that have begun carry on{when}. See reserver list.")
            raise
        self.emit(result)
        if result.moved and not (self.args.plan or self.args.hold):
            self.note_if_simulated()
        return NO if result.failed else DONE

    def describe(self, screen: Screen, result: Moves) -> None:
        if not result.moved and not result.failed:
            screen.say("Nothing to move.")
            return
        done, not_done = self._words()
        screen.say(
            f"{done} {len(result.moved):,} of "
            f"{humanize.counted(len(result.moved) + len(result.failed), 'instance')}."
            + (" Nothing was changed." if self.args.plan else "")
        )
        ids = {each.instance for each in result.moved} | {each.instance for each in result.failed}
        names = self.instance_names(ids)
        screen.table(
            [Column("id", "id"), Column("name"), Column("from"), Column("to")],
            [(one.instance, names.get(one.instance), one.from_, one.to) for one in result.moved],
            done,
        )
        screen.table(
            [Column("id", "id"), Column("name"), Column("reason", "prose")],
            [(one.instance, names.get(one.instance), one.reason) for one in result.failed],
            not_done,
        )
        if self.args.hold and result.reservations:
            self._describe_holds(screen, result.reservations)

    def _words(self) -> tuple[str, str]:
        if self.args.plan:
            return "Would move", "Would not move"
        if self.args.hold:
            return "Holding room for", "Not held"
        return ("Moved", "Not moved") if self.args.wait else ("Moving", "Not moving")

    def _describe_holds(self, screen: Screen, ids: tuple[str, ...]) -> None:
        expires = None
        # They were made together, and the first is the first to expire.
        with contextlib.suppress(ReserverError):
            expires = self.client.show(ids[0]).expires_at
        settings = [word for file in self._options.config_file for word in ("--config-file", file)]
        screen.heading("Nothing has stopped yet")
        screen.fields(
            [
                ("holds expire", humanize.moment(expires)),
                ("to move them", shlex.join(["reserver", "commit", *settings, *ids])),
            ]
        )


class Move(_Moving):
    """Move instances to other hosts; each guest restarts.

    The destination is held before the guest stops. Exits 3, with a reason for
    each, if some instances are not moved.

      reserver instance move web-1 web-2 --zone az2
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        arguments.add_id(parser, several=True)
        for place in _PLACES:
            parser.add_argument(f"--{place}", help=f"only to this {place}")
        parser.add_argument(
            "--plan", action="store_true", help="say what would move where, and change nothing"
        )
        arguments.add_no_wait(parser)
        parser.set_defaults(hold=False)

    def take_action(self, args: Args) -> int:
        to = {place: getattr(args, place) for place in _PLACES}
        return self.carry_out(
            lambda **how: self.client.instance_move(args.ids, project=args.project, **to, **how)
        )


class Evacuate(_Moving):
    """Disable hosts, and move all their instances elsewhere.

    Each guest restarts. Exits 3, with a reason for each, if some instances are
    not moved. A silent host must be fenced first.

      reserver evacuate node-01 --plan
      reserver evacuate --rack r7 --hold --ttl 2h
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("hosts", nargs="*", metavar="HOST", help="a host to empty")
        parser.add_argument(
            "--rack", action="append", default=[], help="every host of this rack; repeat for more"
        )
        how = parser.add_mutually_exclusive_group()
        how.add_argument(
            "--plan", action="store_true", help="say what would move where, and change nothing"
        )
        how.add_argument(
            "--hold",
            action="store_true",
            help="reserve every destination, and stop nothing until `reserver commit`",
        )
        parser.add_argument(
            "--ttl",
            type=arguments.duration,
            metavar="TIME",
            help="how long --hold lasts: 90, 90s, 2m, 1h or 1d",
        )
        arguments.add_no_wait(parser)

    def take_action(self, args: Args) -> int:
        if not args.hosts and not args.rack:
            raise BadInput("evacuate: name a HOST, or give --rack")
        if args.ttl is not None and not args.hold:
            raise BadInput("--ttl: goes only with --hold")
        hosts = list(dict.fromkeys([*args.hosts, *self._hosts_in(args.rack)]))
        status = self.carry_out(
            lambda **how: self.client.evacuate(hosts, hold=args.hold, ttl=args.ttl, **how)
        )
        if not args.plan:
            note("The hosts stay disabled until: reserver host enable HOST")
        return status

    def _hosts_in(self, racks: list[str]) -> list[str]:
        fleet = self.client.host_list() if racks else []
        known = {host.rack for host in fleet if host.rack}
        for rack in racks:
            if rack not in known:
                hint = validation.suggestion(rack, known)
                raise NotFound(f"no host is in the rack {validation.quoted(rack)}{hint}")
        return [host.name for host in fleet if host.rack in racks]


class Resize(Command):
    """Give an instance new amounts; its guest restarts.

    It stays on its host if it fits there, and otherwise moves. Exits 3, with
    the reason, if it keeps its old size.

      reserver instance resize web-1 --resource VCPU=8
    """

    view = Reservation

    def add_arguments(self, parser: ArgumentParser) -> None:
        arguments.add_id(parser)
        parser.add_argument(
            "--resource",
            required=True,
            action="append",
            type=arguments.amount,
            metavar="CLASS=N",
            help="the new amount, as in VCPU=8; repeat it for each class that changes",
        )
        arguments.add_no_wait(parser)

    def take_action(self, args: Args) -> int:
        resources = arguments.amounts(args.resource, "--resource")
        self.note_if_slow("a host")
        result = self.client.instance_resize(
            args.id, resources, wait=args.wait, project=args.project
        )
        self.emit(result)
        self.note_if_simulated()
        if any(each.state == "released" for each in result.instances):
            return NO
        return reservations.status([result], waited=args.wait)

    def describe(self, screen: Screen, result: Reservation) -> None:
        details.reservation(screen, result)
