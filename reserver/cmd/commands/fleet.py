"""The `fleet` commands."""

import json
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from reserver.cmd.command import Args, Command, note
from reserver.cmd.commands.hosts import NO_HOSTS
from reserver.cmd.output import details, humanize
from reserver.cmd.output.terminal import Column, Screen
from reserver.errors import BadInput
from reserver.model.messages.results import Imported
from reserver.model.specs.host import parse_fleet


class Import(Command):
    """Add or update hosts from a file or URL, all or none.

    The format is told by the content:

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
        parser.add_argument("file", metavar="FILE_OR_URL", help="or - for standard input")
        parser.add_argument("--dry-run", action="store_true", help="only say what would change")
        parser.add_argument(
            "--name", help="the host's name, for capabilities XML (default: the file's stem)"
        )
        parser.add_argument("--save", metavar="FILE", help="with a URL: keep what it gave, as JSON")

    def take_action(self, args: Args) -> None:
        # Every command's module is loaded for the help, and these are slow to load.
        from reserver.importers import detect, merge
        from reserver.importers.sources import placement

        if placement.is_url(args.file):
            if args.name is not None:
                raise BadInput(detect.NAME_IS_FOR_XML)
            saved = placement.fetch(args.file)
            if args.save is not None:
                _save(args.save, saved)
            found = detect.from_placement(args.file, saved)
        elif args.save is not None:
            raise BadInput("--save goes only with a Placement service's URL")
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
        # Only now, so that an error stays the only line.
        for each in found.notes:
            note(each)
        self.emit(result)

    def describe(self, screen: Screen, result: Imported) -> None:
        details.imported(screen, result, "host")
        if result.instances:
            verbs = (
                "Would add, change or release" if result.dry_run else "Added, changed or released"
            )
            screen.say(f"{verbs} {humanize.counted(result.instances, 'imported instance')}.")
        screen.table(
            [Column("host"), Column("field"), Column("now", "prose"), Column("would be", "prose")],
            [(host, field, old or "-", new or "-") for host, field, old, new in self._changes],
            "Changes",
        )


def _save(path: str, document: dict[str, Any]) -> None:
    try:
        Path(path).write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise BadInput(f"{path}: cannot be written: {error.strerror}") from None


class Export(Command):
    """Print every host as a fleet file.

    `reserver fleet import` reads it back. It holds the inventories, not their
    use or the hosts' status.
    """

    formats = ("yaml", "json")

    def take_action(self, args: Args) -> None:
        fleet = self.client.fleet_export()
        self.emit(fleet)
        if not fleet["hosts"]:
            note(NO_HOSTS)
