"""The `host` commands."""

from argparse import ArgumentParser

from reserver.cmd.command import Args, Command, note
from reserver.cmd.output import charts, details, humanize
from reserver.cmd.output.terminal import Column, Screen
from reserver.model.messages.results import Host

NO_HOSTS = "No hosts yet. Add some with: reserver fleet import FILE"


class List(Command):
    """List the hosts, with their status and use."""

    view = Host

    def take_action(self, args: Args) -> None:
        found = self.client.host_list()
        self.emit(found)
        if not found:
            note(NO_HOSTS)

    def describe(self, screen: Screen, result: list[Host]) -> None:
        screen.table(
            [
                Column("name"),
                Column("status", "state"),
                Column("cell", spare=True),
                Column("zone", spare=True),
                Column("rack", spare=True),
                Column("used/capacity", "prose"),
            ],
            [
                (
                    host.name,
                    _status(host),
                    host.cell,
                    host.zone,
                    host.rack,
                    humanize.use(host.used, host.capacity),
                )
                for host in result
            ],
        )


class _OneHost(Command):
    view = Host

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("name", metavar="HOST", help="the host's name")

    def describe(self, screen: Screen, result: Host) -> None:
        screen.heading(f"Host {result.name}")
        screen.fields(
            [
                ("status", _status(result)),
                ("reason", result.reason),
                ("reported", humanize.moment(result.reported_at)),
                ("cell", result.cell),
                ("zone", result.zone),
                ("rack", result.rack),
                ("aggregates", ", ".join(result.aggregates)),
            ]
        )


class Show(_OneHost):
    """Show a host's tree, its use, and its instances.

    If the host is not up, or is avoided after refusing claims, it says why.
    """

    def take_action(self, args: Args) -> None:
        self.emit(self.client.host_show(args.name))

    def describe(self, screen: Screen, result: Host) -> None:
        super().describe(screen, result)
        charts.providers(screen, result.providers)
        details.instances(screen, result.instances, "Instances")


class Enable(_OneHost):
    """Let a disabled host take new instances again."""

    def take_action(self, args: Args) -> None:
        self.emit(self.client.host_enable(args.name))


class Disable(_OneHost):
    """Place nothing new on a host; what it holds stays."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument("--reason", help="why, for `reserver host show` to tell")

    def take_action(self, args: Args) -> None:
        self.emit(self.client.host_disable(args.name, reason=args.reason))


class Fence(_OneHost):
    """Give your word that a host is off, so it can be evacuated.

    Reserver does not switch it off: do that first. If its guests still run,
    evacuating it may start a second copy of each on the same disk.
    """

    def take_action(self, args: Args) -> None:
        self.emit(self.client.host_fence(args.name))


class Unfence(_OneHost):
    """Let a fenced host that has returned run guests again.

    If it was evacuated, it stays disabled until `reserver host enable`.
    """

    def take_action(self, args: Args) -> None:
        self.emit(self.client.host_unfence(args.name))


class Delete(_OneHost):
    """Remove an empty host from the fleet.

    Exits 3, and names the instances, if it still has some.
    """

    def take_action(self, args: Args) -> None:
        self.emit(self.client.host_delete(args.name))

    def describe(self, screen: Screen, result: Host) -> None:
        screen.say(f"Deleted the host {result.name}.")


def _status(host: Host) -> str:
    return f"{host.status} (avoided)" if host.avoided else host.status
