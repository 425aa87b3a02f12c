"""The commands that ask about a request and change nothing."""

import json
from argparse import ArgumentParser

from reserver.cmd import arguments
from reserver.cmd.command import EXIT_NO, EXIT_OK, Args, Command
from reserver.cmd.output import humanize
from reserver.cmd.output.terminal import TextOutput
from reserver.model.messages import results


class Explain(Command):
    """Say whether a request fits; if not, why and what would.

    Changes nothing. Exits 3 if it would not fit.

      reserver explain --resource VCPU=16 --trait HW_CPU_X86_AVX2
      reserver explain --file request.json -f json
    """

    view = results.Explanation

    def add_arguments(self, parser: ArgumentParser) -> None:
        _add_question(parser)

    def take_action(self, args: Args) -> int:
        request = arguments.request_from(args)
        result = self.client.explain(request, external=args.external)
        self.emit(result)
        return EXIT_OK if result.fits else EXIT_NO

    def describe(self, out: TextOutput, result: results.Explanation) -> None:
        out.paragraph(result.reason)
        rows = [{"hosts": f"{each.hosts:,}", "why": each.constraint} for each in result.removed]
        out.table(rows, "Ruled out", wrap=["why"])
        if result.would_fit:
            out.heading("This would fit")
            fields = dict(result.would_fit)
            parts = {f"part {name}": part for name, part in fields.pop("parts", {}).items()}
            out.fields({name: _one_line(value) for name, value in (fields | parts).items()})


def _add_question(parser: ArgumentParser) -> None:
    arguments.add_request(parser)
    parser.add_argument(
        "--external", action="store_true", help="ask about Nova's hosts, and not the agents'"
    )


def _one_line(value: object) -> str:
    """Format the value of a request's field on one line."""
    if isinstance(value, dict):
        return " ".join(
            _one_line(each) if name in ("resources", "traits") else f"{name}={each}"
            for name, each in value.items()
        )
    if isinstance(value, list | tuple):
        nested = any(isinstance(each, list | tuple) for each in value)
        return ("; " if nested else " ").join(map(_one_line, value))
    return value if isinstance(value, str) else json.dumps(value)


class Capacity(Command):
    """Count how many more instances of a request would fit.

    It counts single boots, one after another, so --count has no effect.
    It changes nothing, and exits 0 even if none would fit.

      reserver capacity --resource VCPU=2 --resource MEMORY_MB=4096 --by zone
    """

    view = results.Capacity

    def add_arguments(self, parser: ArgumentParser) -> None:
        _add_question(parser)
        parser.add_argument(
            "--by", choices=("cell", "zone", "rack"), help="also count each cell, zone or rack"
        )

    def take_action(self, args: Args) -> None:
        request = arguments.request_from(args)
        self.emit(self.client.capacity(request, by=args.by, external=args.external))

    def describe(self, out: TextOutput, result: results.Capacity) -> None:
        instances = humanize.plural(result.count, "more instance")
        if result.exact:
            out.paragraph(f"{instances} would fit.")
        else:
            out.paragraph(f"At least {instances} would fit; an exact count would take too long.")
        if result.reason:
            out.paragraph(f"{result.reason[0].upper()}{result.reason[1:].rstrip('.')}.")
        title = "instances" if result.exact else "at least"
        rows = [{str(result.by): name, title: f"{n:,}"} for name, n in result.domains.items()]
        out.table(rows, f"If all went to one {result.by}")
