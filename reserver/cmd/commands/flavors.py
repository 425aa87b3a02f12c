"""The `flavor` commands."""

from argparse import ArgumentParser

import msgspec

from reserver.cmd.command import Args, Command, note
from reserver.cmd.output import details, humanize
from reserver.cmd.output.terminal import Column, Screen
from reserver.model.messages.results import Flavor, Imported
from reserver.model.specs.flavor import FIELDS
from reserver.model.specs.request import Request


class Import(Command):
    """Add or update the flavors of a file, all or none.

    It is a flavor file, or what `openstack flavor list --long` prints. Flavors
    that it does not name are left alone. The smallest flavor file is:

      flavors:
        - name: small
          resources: {VCPU: 2, MEMORY_MB: 4096}
    """

    view = Imported

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("file", metavar="FILE", help="or - for standard input")
        parser.add_argument("--dry-run", action="store_true", help="only say what would change")

    def take_action(self, args: Args) -> None:
        from reserver.importers import detect

        flavors, notes = detect.read_flavors(args.file)
        result = self.client.flavor_import(flavors, dry_run=args.dry_run)
        for each in notes:
            note(each)
        self.emit(result)

    def describe(self, screen: Screen, result: Imported) -> None:
        details.imported(screen, result, "flavor")


class List(Command):
    """List the flavors, with the total size of each."""

    view = Flavor

    def take_action(self, args: Args) -> None:
        found = self.client.flavor_list()
        self.emit(found)
        if not found:
            note("No flavors yet. Add some with: reserver flavor import FILE")

    def describe(self, screen: Screen, result: list[Flavor]) -> None:
        screen.table(
            [
                Column("name"),
                Column("resources", "prose"),
                Column("parts", spare=True),
                Column("traits", "prose"),
            ],
            [
                (flavor.name, humanize.amounts(r.size()), ", ".join(r.parts), " ".join(r.traits))
                for flavor, r in zip(result, map(_request, result), strict=True)
            ],
        )


class Show(Command):
    """Show what a flavor asks for."""

    view = Flavor

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("name", metavar="NAME", help="the flavor's name")

    def take_action(self, args: Args) -> None:
        self.emit(self.client.flavor_show(args.name))

    def describe(self, screen: Screen, result: Flavor) -> None:
        request = _request(result)
        screen.heading(f"Flavor {result.name}")
        screen.fields(
            [
                ("resources", humanize.amounts(request.resources)),
                ("traits", " ".join(request.traits)),
                ("same subtree", "; ".join(map(", ".join, request.same_subtree))),
                ("isolate", "yes" if request.isolate else None),
            ]
        )
        screen.table(
            [
                Column("part"),
                Column("count"),
                Column("resources", "prose"),
                Column("traits", "prose"),
            ],
            [
                (name, str(part.count), humanize.amounts(part.resources), " ".join(part.traits))
                for name, part in request.parts.items()
            ],
            "Parts",
        )


def _request(flavor: Flavor) -> Request:
    # A newer worker may give fields that this version lacks.
    return msgspec.convert({k: v for k, v in flavor.request.items() if k in FIELDS}, Request)
