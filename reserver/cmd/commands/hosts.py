"""The `host` commands, and the `fleet` commands that import and export all the hosts."""

import collections
import json
import re
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from reserver.cmd.command import Args, Command, print_note
from reserver.cmd.output import charts, details, humanize, switch
from reserver.cmd.output.terminal import TextOutput
from reserver.errors import BadInput
from reserver.model.backends import AGENT
from reserver.model.messages.results import ChangedHost, Exported, Host, Imported, ImportedExternal
from reserver.model.specs.host import parse_fleet
from reserver.model.text import list_names

_NO_HOSTS = "No hosts yet. Add some with: reserver fleet import FILE"
_MOST_CHANGES = 100  # rows in the table of a dry run


class List(Command):
    """List the hosts and pools, with their status and usage."""

    view = Host

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--status", help="only those that are up, silent, disabled or fenced")
        for place in ("cell", "zone", "rack"):
            parser.add_argument(f"--{place}", help=f"only those in this {place}")

    def take_action(self, args: Args) -> None:
        filters = {name: getattr(args, name) for name in ("status", "cell", "zone", "rack")}
        note = "No host matches." if any(filters.values()) else _NO_HOSTS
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

    If the host is not up, or is avoided after refusing claims, it says why.
    """

    def take_action(self, args: Args) -> None:
        self.emit(self.client.host_show(args.name))

    def describe(self, out: TextOutput, result: Host) -> None:
        super().describe(out, result)
        charts.provider_tree(out, result.providers)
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


class ImportFleet(Command):
    """Add or update hosts from a file or URL, all or none.

    The format is detected from the content, which may be:

      a fleet file, as YAML or JSON
      a Placement service's URL, or what --save wrote
      openstack hypervisor list --long, or aggregate list --long
      virsh capabilities
      an RVTools workbook
      a workbook or CSV with a row for each host

    Hosts that the file does not name are left alone, and a second import
    changes nothing. The smallest fleet file is:

      hosts:
        - name: node-1
          inventory: {VCPU: 32, MEMORY_MB: 131072}

    With --external, the ledger takes over all that a Placement holds, so that
    reserver-placement can serve Nova in its place. What is gone from that
    Placement is then deleted here too.
    """

    view = Imported

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("file", metavar="FILE_OR_URL", help="a file, a URL, or - for stdin")
        parser.add_argument("--dry-run", action="store_true", help="only say what would change")
        parser.add_argument(
            "--name", help="the host's name, for capabilities XML (default: the file's stem)"
        )
        parser.add_argument("--save", metavar="FILE", help="save the URL's data as JSON")
        parser.add_argument(
            "--external", action="store_true", help="take a whole Placement, as external hosts"
        )
        parser.add_argument(
            "--overwrite",
            action="store_true",
            help="with --external: discard what has been written through reserver-placement",
        )

    def take_action(self, args: Args) -> None:
        # These are slow to import, and --help imports every command's module.
        from reserver.importers import detect, merge
        from reserver.importers.sources import placement

        is_url, self._changes = placement.is_url(args.file), []
        if re.fullmatch(r"[\w.-]+:\d+(/\S*)?", args.file) and not Path(args.file).exists():
            raise BadInput(f"{args.file}: a URL must begin with http:// or https://")
        if args.name is not None and (is_url or args.external):
            raise BadInput(detect.NAME_IS_FOR_XML)
        if args.save is not None and not is_url:
            raise BadInput("--save can be used only with a Placement service's URL")
        if args.overwrite and not args.external:
            raise BadInput("--overwrite can be used only with --external")
        if args.external:
            saved = _read_service(args) if is_url else detect.read_placement(args.file)
            flags = {"dry_run": args.dry_run, "external": True, "overwrite": args.overwrite}
            self.view = ImportedExternal
            return self.emit(self.client.fleet_import(saved, **flags))
        if is_url:
            found = detect.from_placement(args.file, _read_service(args))
        else:
            found = detect.read_hosts(args.file, args.name)
        known = {}
        if found.merge or args.dry_run:
            known = {host.name: host for host in parse_fleet(self.client.fleet_export())}
        fleet = found.fleet(known)
        result = self.client.fleet_import(fleet, dry_run=args.dry_run)
        self._changes = [
            (host.name, *difference)
            for host in (parse_fleet(fleet) if args.dry_run else ())
            for difference in merge.differences(known.get(host.name), host)
        ]
        # The notes come last, so that an import that fails prints only its error.
        for each in found.notes:
            print_note(each)
        self.emit(result)

    def describe(self, out: TextOutput, result: Imported) -> None:
        if isinstance(result, ImportedExternal):
            return switch.show_import(out, result)
        details.show_import(out, result, "host")
        if result.instances:
            verb = (
                "Would add, change or release" if result.dry_run else "Added, changed or released"
            )
            out.paragraph(f"{verb} {humanize.plural(result.instances, 'external instance')}.")
        _list_changes(out, self._changes)


def _list_changes(out: TextOutput, changes: list[tuple[str, str, str, str]]) -> None:
    """Hosts share a row if a field changes in the same way on each."""
    hosts = collections.defaultdict(list)
    for host, field, old, new in changes:
        hosts[field, old, new].append(host)
    rows = [
        {"host": list_names(names, 3), "field": field, "now": old or "-", "would be": new or "-"}
        for (field, old, new), names in hosts.items()
    ]
    out.table(rows[:_MOST_CHANGES], "Changes", wrap=["host", "now", "would be"])
    if more := len(rows[_MOST_CHANGES:]):
        out.paragraph(f"The table leaves out {humanize.plural(more, 'further change')}.")


def _read_service(args: Args) -> dict[str, Any]:
    from reserver.importers.sources import placement_api

    if args.external:
        saved = placement_api.read_whole(placement_api.Service(args.file).negotiated())
    else:
        saved = placement_api.read(args.file)
    if args.save is not None:
        _save(args.save, saved)
    return saved


def _save(path: str, document: dict[str, Any]) -> None:
    try:
        Path(path).write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise BadInput(f"{path}: cannot be written: {error.strerror}") from None


class ExportFleet(Command):
    """Print the fleet as a file, or write it to an empty Placement.

    `reserver fleet import` reads the file back. It holds the inventories, but
    not their usage, the hosts' status or any external host.

    With --to-placement, it writes the external hosts and their consumers into
    an empty Placement, and checks the result. If it is interrupted, run it
    again to finish.
    """

    formats = ("yaml", "json")

    def get_parser(self, prog_name: str) -> ArgumentParser:
        parser = super().get_parser(prog_name)
        parser.set_defaults(format=None)  # it depends on --to-placement
        return parser

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--to-placement", metavar="URL", help="an empty Placement service")

    def take_action(self, args: Args) -> None:
        args.format = args.format or ("yaml" if args.to_placement is None else "table")
        result = self.client.fleet_export(to_placement=args.to_placement)
        self.emit(result)
        if args.to_placement is None and not any(result.values()):
            external = "Every host is external, and only --to-placement exports those."
            print_note(external if self.client.host_list() else _NO_HOSTS)

    def describe(self, out: TextOutput, result: Exported) -> None:
        switch.show_export(out, result)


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
    return f"{host.status} (avoided)" if host.avoided else host.status
