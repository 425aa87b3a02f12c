"""The `flavor` commands."""

from argparse import ArgumentParser

import msgspec

from reserver.cmd.command import Args, Command, print_note
from reserver.cmd.output import details, humanize
from reserver.cmd.output.terminal import TextOutput
from reserver.model.messages.results import Flavor, Imported
from reserver.model.specs.flavor import FIELDS
from reserver.model.specs.request import Request


class Import(Command):
    """Add or update the flavors of a file, all or none.

    FILE is a flavor file, or the output of `openstack flavor list --long`.
    Flavors that it does not name are left alone. The smallest flavor file is:

      flavors:
        - name: small
          resources: {VCPU: 2, MEMORY_MB: 4096}
    """

    view = Imported

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("file", metavar="FILE", help="a file, or - for standard input")
        parser.add_argument("--dry-run", action="store_true", help="only say what would change")

    def take_action(self, args: Args) -> None:
        from reserver.importers import detect

        flavors, notes = detect.read_flavors(args.file)
        result = self.client.flavor_import(flavors, dry_run=args.dry_run)
        for each in notes:
            print_note(each)
        self.emit(result)

    def describe(self, out: TextOutput, result: Imported) -> None:
        details.show_import(out, result, "flavor")


class List(Command):
    """List the flavors, with the total size of each."""

    view = Flavor

    def take_action(self, args: Args) -> None:
        note = "No flavors yet. Add some with: reserver flavor import FILE"
        self.emit(self.client.flavor_list(), if_empty=note)

    def describe(self, out: TextOutput, result: list[Flavor]) -> None:
        rows = [
            {
                "name": flavor.name,
                "resources": humanize.amounts(request.size()),
                "parts": ", ".join(request.parts),
                "traits": " ".join(request.traits),
            }
            for flavor, request in zip(result, map(_request, result), strict=True)
        ]
        out.table(rows, optional=["parts"], wrap=["resources", "traits"])


class Show(Command):
    """Show what a flavor asks for."""

    view = Flavor

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("name", metavar="NAME", help="the flavor's name")

    def take_action(self, args: Args) -> None:
        self.emit(self.client.flavor_show(args.name))

    def describe(self, out: TextOutput, result: Flavor) -> None:
        request = _request(result)
        out.heading(f"Flavor {result.name}")
        out.fields(
            {
                "resources": humanize.amounts(request.resources),
                "traits": " ".join(request.traits),
                "same subtree": "; ".join(map(", ".join, request.same_subtree)),
                "isolate": "yes" if request.isolate else None,
                "allow flat": "yes" if request.allow_flat else None,
            }
        )
        rows = [
            {
                "part": name,
                "count": str(part.count),
                "resources": humanize.amounts(part.resources),
                "traits": " ".join(part.traits),
            }
            for name, part in request.parts.items()
        ]
        out.table(rows, "Parts", wrap=["resources", "traits"])


def _request(flavor: Flavor) -> Request:
    # A newer worker may send fields that this version lacks.
    return msgspec.convert({k: v for k, v in flavor.request.items() if k in FIELDS}, Request)
