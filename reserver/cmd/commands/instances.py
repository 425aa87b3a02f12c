"""The `instance` commands."""

import contextlib
import functools
from argparse import ArgumentParser
from collections.abc import Callable

from reserver.cmd import arguments
from reserver.cmd.command import EXIT_NO, EXIT_OK, Args, Command, in_turn, print_note
from reserver.cmd.output import details
from reserver.cmd.output.terminal import TextOutput
from reserver.errors import ReserverError
from reserver.model.messages.results import Console, Instance


class List(Command):
    """List the instances, including held and evicted ones."""

    view = Instance

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--host", help="only those on this host")
        parser.add_argument("--project", help="only those of this project")
        arguments.add_tags(parser, "only those with this tag; if repeated, with all of them")
        parser.add_argument("--state", help="only those in this state, such as stopped or evicted")

    def take_action(self, args: Args) -> None:
        note = "No live instance matches."
        if not (args.host or args.project or args.tag or args.state):
            note = "No live instances. Start one with: reserver boot --resource VCPU=1"
        filters = {"host": args.host, "project": args.project, "state": args.state}
        found = self.client.instance_list(
            tags=arguments.by_name(args.tag or [], "--tag"), **filters
        )
        self.emit(found, if_empty="" if found else self.unknown_host(args.host) or note)

    def describe(self, out: TextOutput, result: list[Instance]) -> None:
        details.list_instances(out, result)


class Show(Command):
    """Show an instance, and draw where it sits in its host."""

    view = Instance

    def add_arguments(self, parser: ArgumentParser) -> None:
        arguments.add_id(parser)

    def take_action(self, args: Args) -> None:
        self.emit(self.client.instance_show(args.id, project=args.project))

    def describe(self, out: TextOutput, result: Instance) -> None:
        host_paths: list[str] = []
        if result.host and result.allocations:
            # If the workers are down, the instance is still shown, without the rest of its host.
            with contextlib.suppress(ReserverError):
                host_paths = [each.path for each in self.client.host_show(result.host).providers]
        details.show_instance(out, result, host_paths)


class Release(Command):
    """Delete guests and their disks permanently.

    An instance's share of its host is free once the host has answered. The disk
    of an adopted guest is kept, unless you give --erase.
    For a server or migration of Nova's, this only frees its room, and Nova is
    not told: use it for an allocation that Nova has leaked.
    """

    view = Instance

    def add_arguments(self, parser: ArgumentParser) -> None:
        arguments.add_id(parser, "+")
        parser.add_argument("--erase", action="store_true", help="remove an adopted disk too")
        arguments.add_no_wait(parser)

    def take_action(self, args: Args) -> None:
        # Look up every ID first, so that nothing changes if one is mistyped.
        named = [
            self.client.instance_show(each, project=args.project, strict=True) for each in args.ids
        ]
        # One that is held with others is refused, so it goes first, while nothing has changed.
        ids = [each.id for each in sorted(named, key=self._held_with_others, reverse=True)]
        release = functools.partial(self.client.instance_release, wait=args.wait, erase=args.erase)
        released = dict(zip(ids, in_turn(release, ids), strict=True))
        self.emit([released[each.id] for each in named], unwrap=True)

    def _held_with_others(self, instance: Instance) -> bool:
        held = instance.state == "held"
        return held and len(self.client.show(instance.reservation).instances) > 1

    def describe(self, out: TextOutput, result: list[Instance]) -> None:
        details.list_instances(out, result)


class _OrderCommand(Command):
    """Gives the hosts an order for each instance, and waits for their answers."""

    view = Instance

    def add_arguments(self, parser: ArgumentParser) -> None:
        arguments.add_id(parser, "+")
        arguments.add_no_wait(parser)

    def order(self, call: Callable[..., list[Instance]]) -> int:
        self.note_if_slow("a host")
        result = call(self.args.ids, wait=self.args.wait, project=self.args.project)
        self.emit(result, unwrap=True)
        self.note_if_simulated()
        return EXIT_NO if self.args.wait and any(each.waiting for each in result) else EXIT_OK

    def describe(self, out: TextOutput, result: list[Instance]) -> None:
        details.list_instances(out, result)


class Stop(_OrderCommand):
    """Shut guests down. They keep their disks and their room.

    Exits 3 if a host has not done so. Its order is then repeated until it has.
    """

    def take_action(self, args: Args) -> int:
        return self.order(self.client.instance_stop)


class Start(_OrderCommand):
    """Start stopped, paused or evicted guests.

    Exits 3 if a host has not done so. Its order is then repeated until it has.
    An evicted instance is placed again, and the command exits 3 if it finds no room.
    """

    def take_action(self, args: Args) -> int:
        return self.order(self.client.instance_start)


class Reboot(_OrderCommand):
    """Shut guests down, and start them again.

    Exits 3 if a host has not done so. Its order is then repeated until it has.
    """

    def take_action(self, args: Args) -> int:
        return self.order(self.client.instance_reboot)


class Extend(Command):
    """Give an instance a new lifetime, counting from now.

    Exits 3, with the reason, if its room is promised to other work by then.

      reserver instance extend train --lifetime 12h
    """

    view = Instance

    def add_arguments(self, parser: ArgumentParser) -> None:
        arguments.add_id(parser)
        arguments.add_duration(parser, "--lifetime", "how long from now it lasts", required=True)

    def take_action(self, args: Args) -> None:
        self.emit(self.client.instance_extend(args.id, args.lifetime, project=args.project))

    def describe(self, out: TextOutput, result: Instance) -> None:
        details.show_instance(out, result, ())


class Adopt(_OrderCommand):
    """Take over guests that are on their hosts already.

    They are not restarted. `instance list` shows the guests that Reserver did
    not make, and `audit` those of its own that a restored ledger does not know.

      reserver instance adopt old-db --project shop
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "ids", nargs="+", metavar="GUEST", help="a guest's name or UUID, or its claim's id"
        )
        parser.add_argument("--project", help="the project that gets them")
        arguments.add_no_wait(parser)

    def take_action(self, args: Args) -> int:
        return self.order(self.client.instance_adopt)


class Log(Command):
    """Show the end of a guest's serial console."""

    view = Console

    def add_arguments(self, parser: ArgumentParser) -> None:
        arguments.add_id(parser)

    def take_action(self, args: Args) -> None:
        result = self.client.instance_log(args.id, project=args.project)
        self.emit(result)
        if not result.text:
            print_note("The guest has written nothing to its serial console.")

    def describe(self, out: TextOutput, result: Console) -> None:
        out.console(result.text)
