"""The `fleet` commands, which import and export all the hosts."""

import collections
import json
import re
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from reserver.cmd.command import Args, Command, print_note
from reserver.cmd.commands.hosts import NO_HOSTS
from reserver.cmd.output import details, humanize, switch
from reserver.cmd.output.terminal import TextOutput
from reserver.errors import BadInput
from reserver.model.messages.results import Exported, Imported, ImportedExternal
from reserver.model.specs.host import parse_fleet
from reserver.model.text import list_names

_MOST_CHANGES = 100  # rows in the table of a dry run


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
    """Print the fleet, or write it to an empty Placement.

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
            print_note(external if self.client.host_list() else NO_HOSTS)

    def describe(self, out: TextOutput, result: Exported) -> None:
        switch.show_export(out, result)
