"""The `instance` commands."""

import contextlib
import functools
from argparse import ArgumentParser

from reserver.cmd import arguments
from reserver.cmd.command import Args, Command, in_turn
from reserver.cmd.output import details
from reserver.cmd.output.terminal import TextOutput
from reserver.errors import ReserverError
from reserver.model.messages.results import Instance


class List(Command):
    """List the live instances, including held ones."""

    view = Instance

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--host", help="only those on this host")
        parser.add_argument("--project", help="only those of this project")

    def take_action(self, args: Args) -> None:
        note = "No live instance matches."
        if args.host is None and args.project is None:
            note = "No live instances. Start one with: reserver boot --resource VCPU=1"
        found = self.client.instance_list(host=args.host, project=args.project)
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

    An instance's share of its host is free once the host has answered.
    For a server or migration of Nova's, this only frees its room, and Nova is
    not told: use it for an allocation that Nova has leaked.
    """

    view = Instance

    def add_arguments(self, parser: ArgumentParser) -> None:
        arguments.add_id(parser, "+")
        arguments.add_no_wait(parser)

    def take_action(self, args: Args) -> None:
        # Look up every ID first, so that nothing changes if one is mistyped.
        named = [
            self.client.instance_show(each, project=args.project, strict=True) for each in args.ids
        ]
        # One that is held with others is refused, so it goes first, while nothing has changed.
        ids = [each.id for each in sorted(named, key=self._held_with_others, reverse=True)]
        release = functools.partial(self.client.instance_release, wait=args.wait)
        released = dict(zip(ids, in_turn(release, ids), strict=True))
        self.emit([released[each.id] for each in named], unwrap=True)

    def _held_with_others(self, instance: Instance) -> bool:
        held = instance.state == "held"
        return held and len(self.client.show(instance.reservation).instances) > 1

    def describe(self, out: TextOutput, result: list[Instance]) -> None:
        details.list_instances(out, result)
