"""The commands that ask about a request and change nothing."""

import json
from argparse import ArgumentParser

from reserver.cmd import arguments
from reserver.cmd.command import DONE, NO, Args, Command
from reserver.cmd.output.terminal import Column, Screen
from reserver.model.messages import results


class Explain(Command):
    """Say whether a request fits; if not, why and what would.

    Changes nothing. Exits 3 if it would not fit.

      reserver explain --resource VCPU=16 --trait HW_CPU_X86_AVX2
      reserver explain --file request.json -f json
    """

    view = results.Explanation

    def add_arguments(self, parser: ArgumentParser) -> None:
        arguments.add_request(parser)

    def take_action(self, args: Args) -> int:
        request = arguments.request_from(args)
        result = self.client.explain(request)
        self.emit(result)
        return DONE if result.fits else NO

    def describe(self, screen: Screen, result: results.Explanation) -> None:
        screen.say(result.reason)
        screen.table(
            [Column("hosts"), Column("why", "prose")],
            [(f"{each.hosts:,}", each.constraint) for each in result.removed],
            "Ruled out",
        )
        if result.would_fit:
            screen.heading("This would fit")
            fields = dict(result.would_fit)
            parts = [(f"part {name}", part) for name, part in fields.pop("parts", {}).items()]
            screen.fields((name, _brief(value)) for name, value in [*fields.items(), *parts])


def _brief(value: object) -> str:
    """A field of a request, on one line."""
    if isinstance(value, dict):
        return " ".join(
            _brief(each) if name in ("resources", "traits") else f"{name}={each}"
            for name, each in value.items()
        )
    if isinstance(value, list | tuple):
        nested = any(isinstance(each, list | tuple) for each in value)
        return ("; " if nested else " ").join(map(_brief, value))
    return value if isinstance(value, str) else json.dumps(value)


class Capacity(Command):
    """Count how many more instances of a request would fit.

    It counts single boots, one after another, so --count has no effect. Changes nothing, and
    exits 0 even if none would fit.

      reserver capacity --resource VCPU=2 --resource MEMORY_MB=4096 --by zone
    """

    view = results.Capacity

    def add_arguments(self, parser: ArgumentParser) -> None:
        arguments.add_request(parser)
        parser.add_argument(
            "--by", choices=("cell", "zone", "rack"), help="also count for each of these alone"
        )

    def take_action(self, args: Args) -> int:
        request = arguments.request_from(args)
        self.emit(self.client.capacity(request, by=args.by))
        return DONE

    def describe(self, screen: Screen, result: results.Capacity) -> None:
        instances = f"{result.count:,} more instance{'s' * (result.count != 1)}"
        if result.exact:
            screen.say(f"{instances} would fit.")
        else:
            screen.say(f"At least {instances} would fit; the exact number is too costly to find.")
        if result.reason:
            screen.say(f"{result.reason[0].upper()}{result.reason[1:].rstrip('.')}.")
        screen.table(
            [Column(result.by or ""), Column("instances" if result.exact else "at least")],
            [(name, f"{count:,}") for name, count in result.domains.items()],
            f"If all went to one {result.by}",
        )
