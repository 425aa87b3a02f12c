"""The commands that move and resize instances."""

import contextlib
import shlex
from argparse import ArgumentParser
from collections.abc import Callable

from reserver.cmd import arguments
from reserver.cmd.command import EXIT_NO, EXIT_OK, Args, Command, print_note
from reserver.cmd.commands.reservations import ReservationCommand, exit_status
from reserver.cmd.output import humanize
from reserver.cmd.output.progress import progress_bar
from reserver.cmd.output.terminal import TextOutput
from reserver.errors import BadInput, NotFound, ReserverError
from reserver.model import validation
from reserver.model.messages.results import Moves

_DESTINATION_FLAGS = ("host", "aggregate", "zone", "cell")


class MoveCommand(Command):
    """A command that plans moves, and may hold or make them."""

    view = Moves

    def add_manner(self, parser: ArgumentParser, may_hold: bool) -> None:
        mode = parser.add_mutually_exclusive_group()
        mode.add_argument(
            "--plan", action="store_true", help="say what would move where, and change nothing"
        )
        parser.set_defaults(hold=False, ttl=None)
        if may_hold:
            text = "reserve the destinations, and stop no guest until `reserver commit`"
            mode.add_argument("--hold", action="store_true", help=text)
            text = "how long --hold lasts"
            arguments.add_duration(parser, "--ttl", text, type=arguments.hold_time)
        text = "keep the guests running, and leave any that cannot move so"
        parser.add_argument("--live", action="store_true", help=text)
        arguments.add_no_wait(parser)

    def holding(self) -> dict[str, object]:
        if self.args.ttl is not None and not self.args.hold:
            raise BadInput("--ttl can be used only with --hold")
        return {"hold": self.args.hold, "ttl": self.args.ttl}

    def run_moves(self, call: Callable[..., Moves], *names: list[str], **options: object) -> int:
        plan, wait = self.args.plan, self.args.wait
        if self.args.live and wait and not plan:
            self.note_if_slow("the guests' memory to be copied")
        try:
            with progress_bar("Planning" if plan else "Moving") as progress:
                result = call(
                    *names, plan=plan, wait=wait, progress=progress, live=self.args.live, **options
                )
        except KeyboardInterrupt:
            if not plan:
                when = "" if self.settings.transport_url else ", at the latest on the next command"
                print_note(f"The moves that have started will continue{when}. See reserver list.")
            raise
        self.emit(result)
        if result.moved and not (plan or self.args.hold):
            self.note_if_simulated()
        return EXIT_NO if result.failed else EXIT_OK

    def describe(self, out: TextOutput, result: Moves) -> None:
        if not result.moved and not result.failed:
            out.paragraph("Nothing to move.")
            return
        done, not_done = self._headings()
        asked = humanize.plural(len(result.moved) + len(result.failed), "instance")
        others = f", and {humanize.plural(len(result.shuffled), 'other')} to make room"
        out.paragraph(
            f"{done} {len(result.moved):,} of {asked}{others if result.shuffled else ''}."
            + (" Nothing was changed." if self.args.plan else "")
        )
        ids = {each.instance for each in (*result.moved, *result.shuffled)}
        names = self.instance_names(ids | {each.instance for each in result.failed})
        moved, shuffled = (
            [
                {"id": m.instance, "name": names.get(m.instance), "from": m.from_, "to": m.to}
                for m in moves
            ]
            for moves in (result.moved, result.shuffled)
        )
        failed = [
            {"id": f.instance, "name": names.get(f.instance), "reason": f.reason}
            for f in result.failed
        ]
        out.table(shuffled, "To make room")
        out.table(moved, done)
        out.table(failed, not_done, wrap=["reason"])
        if self.args.hold and result.reservations:
            self._describe_holds(out, result.reservations)

    def _headings(self) -> tuple[str, str]:
        if self.args.plan:
            return "Would move", "Would not move"
        if self.args.hold:
            return "Holding room for", "Not held"
        return ("Moved", "Not moved") if self.args.wait else ("Moving", "Not moving")

    def _describe_holds(self, out: TextOutput, ids: tuple[str, ...]) -> None:
        expires, pending = None, set[str]()
        # The holds were made in order, so the first one expires first.
        with contextlib.suppress(ReserverError):
            expires = self.client.show(ids[0]).expires_at
            pending = {each.id for each in self.client.list(state="pending")}.intersection(ids)
        settings = [word for file in self._options.config_file for word in ("--config-file", file)]
        out.heading("No guest has been stopped yet")
        commit = shlex.join(["reserver", "commit", *settings, *ids])
        out.fields({"holds expire": humanize.date_and_time(expires), "to move them": commit})
        if pending:
            out.paragraph(
                f"No room is held for {len(pending):,} of these moves, since others must leave it "
                "first, so a boot may still take it. Commit, extend or cancel them all together."
            )


def _add_last_resorts(parser: ArgumentParser) -> None:
    text = "also move other instances, as few as possible, if that makes room"
    parser.add_argument("--shuffle", action="store_true", help=text)
    text = "break a group's policy for an instance that would otherwise be left"
    parser.add_argument("--ignore-group", action="store_true", help=text)


class Move(MoveCommand):
    """Move instances to other hosts, with a restart or live.

    Room on the destination is reserved before the guest stops. Exits 3, with a
    reason for each, if some instances are not moved.

      reserver instance move web-1 web-2 --zone az2
      reserver instance move web-1 --live
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        arguments.add_id(parser, "+")
        for place in _DESTINATION_FLAGS:
            parser.add_argument(f"--{place}", help=f"move them only to this {place}")
        _add_last_resorts(parser)
        self.add_manner(parser, may_hold=False)

    def take_action(self, args: Args) -> int:
        names = (*_DESTINATION_FLAGS, "project", "shuffle", "ignore_group")
        options = {name: getattr(args, name) for name in names}
        return self.run_moves(self.client.instance_move, args.ids, **options)


class Evacuate(MoveCommand):
    """Disable hosts, and move all their instances elsewhere.

    Without --live, each running guest restarts. Exits 3, with a reason for each,
    if some instances are not moved. A silent host must be fenced first.

      reserver evacuate node-01 --plan
      reserver evacuate --rack r7 --hold --ttl 2h
      reserver evacuate node-01 --shuffle
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("hosts", nargs="*", metavar="HOST", help="a host to empty")
        parser.add_argument(
            "--rack", action="append", default=[], help="empty every host in this rack; repeatable"
        )
        _add_last_resorts(parser)
        self.add_manner(parser, may_hold=True)

    def take_action(self, args: Args) -> int:
        if not args.hosts and not args.rack:
            raise BadInput("evacuate: name a HOST, or give --rack")
        options = self.holding() | {"shuffle": args.shuffle, "ignore_group": args.ignore_group}
        hosts = list(dict.fromkeys([*args.hosts, *self._hosts_in(args.rack)]))
        status = self.run_moves(self.client.evacuate, hosts, **options)
        if not args.plan:
            print_note("The hosts stay disabled until you run: reserver host enable HOST")
        return status

    def _hosts_in(self, racks: list[str]) -> list[str]:
        fleet = self.client.host_list() if racks else []
        known = {host.rack for host in fleet if host.rack}
        for rack in racks:
            if rack not in known:
                hint = validation.suggestion(rack, known)
                raise NotFound(f"no host is in the rack {validation.quoted(rack)}{hint}")
        return [host.name for host in fleet if host.rack in racks and not host.is_pool]


class Resize(ReservationCommand):
    """Change an instance's resources; its guest restarts.

    It stays on its host if it fits there, and otherwise moves. Exits 3, with
    the reason, if it keeps its old size.

      reserver instance resize web-1 --resource VCPU=8
      reserver instance resize web-1 --flavor large
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        arguments.add_id(parser)
        arguments.add_resources(parser, "a new amount, as in VCPU=8; repeatable")
        parser.add_argument("--flavor", help="the flavor that gives its whole new size")
        arguments.add_no_wait(parser)

    def take_action(self, args: Args) -> int:
        if not ((resources := arguments.by_name(args.resource or [])) or args.flavor):
            raise BadInput("instance resize: give --resource CLASS=N, or --flavor")
        self.note_if_slow("a host")
        result = self.client.instance_resize(
            args.id, resources, wait=args.wait, project=args.project, flavor=args.flavor
        )
        self.emit(result)
        self.note_if_simulated()
        # An instance that was released meanwhile has not been resized.
        if any(each.state == "released" for each in result.instances):
            return EXIT_NO
        return exit_status([result], waited=args.wait)
