"""The `instance` commands."""

import contextlib
from argparse import ArgumentParser

from reserver.cmd import arguments
from reserver.cmd.command import Args, Command, note
from reserver.cmd.output import details
from reserver.cmd.output.terminal import Screen
from reserver.errors import ReserverError
from reserver.model.messages.results import Instance


class List(Command):
    """List the live instances, held ones included."""

    view = Instance

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--host", help="only those on this host")
        parser.add_argument("--project", help="only this project's")

    def take_action(self, args: Args) -> None:
        found = self.client.instance_list(host=args.host, project=args.project)
        self.emit(found)
        if found:
            return
        if args.host is None and args.project is None:
            note("No live instances. Start one with: reserver boot --resource VCPU=1")
        else:
            note("No live instance matches.")

    def describe(self, screen: Screen, result: list[Instance]) -> None:
        details.instances(screen, result)


class Show(Command):
    """Show an instance, and draw where it sits in its host."""

    view = Instance

    def add_arguments(self, parser: ArgumentParser) -> None:
        arguments.add_id(parser)

    def take_action(self, args: Args) -> None:
        self.emit(self.client.instance_show(args.id, project=args.project))

    def describe(self, screen: Screen, result: Instance) -> None:
        tree: list[str] = []
        if result.host and result.allocations:
            # The instance can be shown from the ledger alone, while the workers are down.
            with contextlib.suppress(ReserverError):
                tree = [each.path for each in self.client.host_show(result.host).providers]
        details.instance(screen, result, tree)


class Release(Command):
    """Remove guests and their disks, for good.

    An instance's share of its host is free once the host has answered.
    """

    view = Instance

    def add_arguments(self, parser: ArgumentParser) -> None:
        arguments.add_id(parser, several=True)
        arguments.add_no_wait(parser)

    def take_action(self, args: Args) -> None:
        # Look all of them up first, so that a mistyped one changes nothing.
        ids = [self.client.instance_show(each, project=args.project).id for each in args.ids]
        self.emit_each([self.client.instance_release(each, wait=args.wait) for each in ids])

    def describe(self, screen: Screen, result: Instance | list[Instance]) -> None:
        details.instances(screen, result if isinstance(result, list) else [result])
