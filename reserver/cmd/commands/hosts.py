"""The `host` commands, and the `fleet` commands that import and export all the hosts."""

import json
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from reserver.cmd.command import Args, Command, print_note
from reserver.cmd.output import charts, details, humanize
from reserver.cmd.output.terminal import TextOutput
from reserver.errors import BadInput
from reserver.model.messages.results import Host, Imported
from reserver.model.specs.host import parse_fleet

_NO_HOSTS = "No hosts yet. Add some with: reserver fleet import FILE"


class List(Command):
    """List the hosts, with their status and usage."""

    view = Host

    def take_action(self, args: Args) -> None:
        self.emit(self.client.host_list(), if_empty=_NO_HOSTS)

    def describe(self, out: TextOutput, result: list[Host]) -> None:
        rows = [
            {
                "name": host.name,
                "status": _status(host),
                "cell": host.cell,
                "zone": host.zone,
                "rack": host.rack,
                "used/capacity": humanize.usage(host.used, host.capacity),
            }
            for host in result
        ]
        out.table(rows, optional=["cell", "zone", "rack"], wrap=["used/capacity"])


class _HostCommand(Command):
    view = Host

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("name", metavar="HOST", help="the host's name")

    def describe(self, out: TextOutput, result: Host) -> None:
        out.heading(f"Host {result.name}")
        out.fields(
            {
                "status": _status(result),
                "reason": result.reason,
                "reported": humanize.date_and_time(result.reported_at),
                "cell": result.cell,
                "zone": result.zone,
                "rack": result.rack,
                "aggregates": ", ".join(result.aggregates),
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
        details.list_instances(out, result.instances, "Instances")


class Enable(_HostCommand):
    """Let a disabled host take new instances again."""

    def take_action(self, args: Args) -> None:
        self.emit(self.client.host_enable(args.name))


class Disable(_HostCommand):
    """Stop placing instances on a host; existing ones stay."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument("--reason", help="the reason, which `reserver host show` will print")

    def take_action(self, args: Args) -> None:
        self.emit(self.client.host_disable(args.name, reason=args.reason))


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


class Delete(_HostCommand):
    """Remove an empty host from the fleet.

    Exits 3, and names the instances, if it still has some.
    """

    def take_action(self, args: Args) -> None:
        self.emit(self.client.host_delete(args.name))

    def describe(self, out: TextOutput, result: Host) -> None:
        out.paragraph(f"Deleted the host {result.name}.")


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
    """

    view = Imported

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("file", metavar="FILE_OR_URL", help="a file, a URL, or - for stdin")
        parser.add_argument("--dry-run", action="store_true", help="only say what would change")
        parser.add_argument(
            "--name", help="the host's name, for capabilities XML (default: the file's stem)"
        )
        parser.add_argument("--save", metavar="FILE", help="save the URL's data as JSON")

    def take_action(self, args: Args) -> None:
        # These are slow to import, and --help imports every command's module.
        from reserver.importers import detect, merge
        from reserver.importers.sources import placement

        if placement.is_url(args.file):
            from reserver.importers.sources import placement_api

            if args.name is not None:
                raise BadInput(detect.NAME_IS_FOR_XML)
            saved = placement_api.read(args.file)
            if args.save is not None:
                _save(args.save, saved)
            found = detect.from_placement(args.file, saved)
        elif args.save is not None:
            raise BadInput("--save can be used only with a Placement service's URL")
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
        details.show_import(out, result, "host")
        if result.instances:
            verb = (
                "Would add, change or release" if result.dry_run else "Added, changed or released"
            )
            out.paragraph(f"{verb} {humanize.plural(result.instances, 'external instance')}.")
        rows = [
            {"host": host, "field": field, "now": old or "-", "would be": new or "-"}
            for host, field, old, new in self._changes
        ]
        out.table(rows, "Changes", wrap=["now", "would be"])


def _save(path: str, document: dict[str, Any]) -> None:
    try:
        Path(path).write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise BadInput(f"{path}: cannot be written: {error.strerror}") from None


class ExportFleet(Command):
    """Print every host as a fleet file.

    `reserver fleet import` reads it back. It holds the inventories, but not
    their usage or the hosts' status.
    """

    formats = ("yaml", "json")

    def take_action(self, args: Args) -> None:
        fleet = self.client.fleet_export()
        self.emit(fleet)
        if not fleet["hosts"]:
            print_note(_NO_HOSTS)


def _status(host: Host) -> str:
    return f"{host.status} (avoided)" if host.avoided else host.status
