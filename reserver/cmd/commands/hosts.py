"""The `host` commands."""

from argparse import ArgumentParser

from reserver.cmd.command import Args, Command, print_note
from reserver.cmd.output import charts, details, humanize
from reserver.cmd.output.terminal import TextOutput
from reserver.model.backends import AGENT
from reserver.model.messages.results import ChangedHost, Host
from reserver.model.text import list_names

NO_HOSTS = "No hosts yet. Add some with: reserver fleet import FILE"


class List(Command):
    """List the hosts and pools, with their status and usage."""

    view = Host

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--status", help="only those that are up, silent, disabled or fenced")
        for place in ("cell", "zone", "rack"):
            parser.add_argument(f"--{place}", help=f"only those in this {place}")

    def take_action(self, args: Args) -> None:
        filters = {name: getattr(args, name) for name in ("status", "cell", "zone", "rack")}
        note = "No host matches." if any(filters.values()) else NO_HOSTS
        self.emit(self.client.host_list(**filters), if_empty=note)

    def describe(self, out: TextOutput, result: list[Host]) -> None:
        _list_hosts(out, result)


class _HostCommand(Command):
    view = Host

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("name", metavar="HOST", help="the host's name")

    def describe(self, out: TextOutput, result: Host) -> None:
        out.heading(f"{_noun(result).title()} {result.name}")
        out.fields(
            {
                "status": _status(result),
                "reason": result.reason,
                "backend": None if result.backend == AGENT else result.backend,
                "uuid": result.uuid,
                "reported": humanize.date_and_time(result.reported_at),
                "cell": result.cell,
                "zone": result.zone,
                "rack": result.rack,
                "aggregates": ", ".join(result.aggregates),
                "pools": _pools(result),
                "shared by": list_names(result.shared_by, 20),
            }
        )


class Show(_HostCommand):
    """Show a host's providers, usage and instances.

    If the host is not up, has maintenance, or is avoided after refusing claims,
    it says why.
    """

    def take_action(self, args: Args) -> None:
        self.emit(self.client.host_show(args.name))

    def describe(self, out: TextOutput, result: Host) -> None:
        super().describe(out, result)
        charts.provider_tree(out, result.providers)
        if counted := sorted({name for each in result.providers for name in each.counted_only}):
            paths = list_names([each.path for each in result.providers if each.counted_only], 3)
            out.heading("Only counted")
            why = "the agent has found no device for this, so guests get none"
            out.paragraph(f"{', '.join(counted)} on {paths}: {why}.", indent=2)
        rows = [
            {
                "provider": p.path,
                "name": p.name,
                "uuid": p.uuid,
                "aggregates": " ".join(p.aggregates),
            }
            for p in result.providers
            if p.name and (p.name, p.uuid) != (result.name, result.uuid)
        ]
        out.table(rows, "In Placement's API", ids=(), wrap=["aggregates"])
        details.list_instances(out, result.instances, "Instances")


class _HostsCommand(_HostCommand):
    """A command that takes several hosts, and changes either all of them or none."""

    def named(self) -> str | list[str]:
        """One name gives one host as the result, and any other number gives a list."""
        return self.args.names[0] if len(self.args.names) == 1 else self.args.names

    def describe(self, out: TextOutput, result: Host | list[Host]) -> None:
        if isinstance(result, list):
            _list_hosts(out, result)
        else:
            super().describe(out, result)


class Set(_HostsCommand):
    """Change the traits, zone, rack or aggregates of hosts.

    Whatever you do not name stays as it is. It changes all the hosts or none.

      reserver host set node-01 node-02 --add-trait CUSTOM_FAST --rack r7
    """

    view = ChangedHost

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("names", nargs="+", metavar="HOST", help="a host's name")
        for flag, metavar, text in (
            ("--add-trait", "TRAIT", "give each host this trait"),
            ("--remove-trait", "TRAIT", "take this trait from each host and all its providers"),
            ("--add-aggregate", "AGGREGATE", "add the hosts to this aggregate"),
        ):
            parser.add_argument(flag, action="append", metavar=metavar, help=f"{text}; repeatable")
        for place in ("zone", "rack"):
            parser.add_argument(f"--{place}", help=f"put the hosts in this {place}")

    def take_action(self, args: Args) -> None:
        result = self.client.host_set(
            self.named(),
            add_traits=args.add_trait,
            remove_traits=args.remove_trait,
            zone=args.zone,
            rack=args.rack,
            add_aggregates=args.add_aggregate,
        )
        self.emit(result)
        for warning in (result[0] if isinstance(result, list) else result).warnings:
            print_note(f"Warning: {warning}.")


class Enable(_HostsCommand):
    """Let disabled hosts take new instances again."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        _add_hosts_or_racks(parser)

    def take_action(self, args: Args) -> None:
        self.emit(self.client.host_enable(self.named(), rack=args.rack))


class Disable(_HostsCommand):
    """Stop placing instances on hosts; existing ones stay."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        _add_hosts_or_racks(parser)
        parser.add_argument("--reason", help="the reason, which `reserver host show` will print")

    def take_action(self, args: Args) -> None:
        self.emit(self.client.host_disable(self.named(), reason=args.reason, rack=args.rack))


class Fence(_HostCommand):
    """Declare that a host is off, so that it can be evacuated.

    Reserver does not switch it off: do that first. If its guests still run,
    evacuating it may start a second copy of each on the same disk.
    """

    def take_action(self, args: Args) -> None:
        self.emit(self.client.host_fence(args.name))


class Unfence(_HostCommand):
    """Let a fenced host that has returned run guests again.

    If it was evacuated, it stays disabled until `reserver host enable`.
    """

    def take_action(self, args: Args) -> None:
        self.emit(self.client.host_unfence(args.name))


class Rename(_HostCommand):
    """Give a host another name. Its guests keep running.

    Then change the name in your fleet files, and restart its agent under the new name: until you
    do, the host is silent. Exits 3 if a host already has that name, or one like it.
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("name", metavar="OLD", help="the host's name")
        parser.add_argument("new_name", metavar="NEW", help="the name that it is to have")

    def take_action(self, args: Args) -> None:
        self.emit(self.client.host_rename(args.name, args.new_name))


class Delete(_HostCommand):
    """Remove an empty host from the fleet.

    Exits 3, and names the instances, if it still has some.
    """

    def take_action(self, args: Args) -> None:
        self.emit(self.client.host_delete(args.name))

    def describe(self, out: TextOutput, result: Host) -> None:
        out.paragraph(f"Deleted the {_noun(result)} {result.name}.")


def _add_hosts_or_racks(parser: ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="HOST", help="a host's name")
    parser.add_argument("--rack", action="append", help="every host in this rack; repeatable")


def _list_hosts(out: TextOutput, hosts: list[Host]) -> None:
    any_external = any(each.backend != AGENT for each in hosts)
    rows = [
        {
            "name": host.name,
            "status": _status(host),
            "backend": host.backend if any_external else None,
            "cell": host.cell,
            "zone": host.zone,
            "rack": host.rack,
            "used/capacity": humanize.usage(host.used, host.capacity),
            "pools": _pools(host),
        }
        for host in hosts
    ]
    out.table(rows, optional=["backend", "cell", "zone", "rack", "pools"], wrap=["used/capacity"])


def _noun(host: Host) -> str:
    return "pool" if host.is_pool else "host"


def _pools(host: Host) -> str:
    return ", ".join(sorted(set(host.pools.values())))


def _status(host: Host) -> str:
    if host.is_pool:
        return f"{host.status} (pool)"
    maintenance = "maintenance" if host.maintenance == "active" else host.maintenance
    notes = ", ".join(filter(None, [maintenance, "avoided" if host.avoided else None]))
    return f"{host.status} ({notes})" if notes else host.status
