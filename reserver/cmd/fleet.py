"""The `fleet` commands."""

from argparse import ArgumentParser

from reserver.cmd import describe
from reserver.cmd.command import Args, Command, note
from reserver.cmd.hosts import NO_HOSTS
from reserver.cmd.screen import Screen
from reserver.fleet import files
from reserver.model.views import Imported


class Import(Command):
    """Add or update the hosts of a fleet file, all or none.

    Hosts that the file does not name are left alone, and a second import
    changes nothing. The smallest fleet file is:

      hosts:
        - name: node-1
          inventory: {VCPU: 32, MEMORY_MB: 131072}
    """

    view = Imported

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("file", metavar="FILE", help="YAML or JSON, or - for standard input")
        parser.add_argument("--dry-run", action="store_true", help="only say what would change")

    def take_action(self, args: Args) -> None:
        fleet = files.read_fleet(args.file)
        self.emit(self.client.fleet_import(fleet, dry_run=args.dry_run))

    def describe(self, screen: Screen, result: Imported) -> None:
        describe.imported(screen, result, "host")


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
