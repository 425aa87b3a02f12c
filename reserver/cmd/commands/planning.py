"""The commands that look at the fleet as a whole: `resilience` and `rebalance`."""

from argparse import ArgumentParser

from reserver.cmd import arguments
from reserver.cmd.command import EXIT_NO, EXIT_OK, Args, Command
from reserver.cmd.commands.moves import MoveCommand
from reserver.cmd.output import humanize
from reserver.cmd.output.terminal import TextOutput
from reserver.errors import BadInput
from reserver.model.messages.results import Loss, Moves
from reserver.model.text import list_names

_NO_BEARING_ON_ROOM = ("key", "image", "ttl", "queue_for", "booking", "ssh_keys", "user_data")
_NAMES_SHOWN = 5


class Resilience(Command):
    """Say which host, rack or zone losses are survivable.

    A loss is survivable if all its instances would have room elsewhere. Changes
    nothing. Exits 3 if any loss is not survivable.

      reserver resilience
      reserver resilience --by rack -f json
    """

    view = Loss

    def add_arguments(self, parser: ArgumentParser) -> None:
        text = "what is lost, one at a time; the default is host"
        parser.add_argument("--by", choices=("host", "rack", "zone"), default="host", help=text)

    def take_action(self, args: Args) -> int:
        losses = self.client.resilience(by=args.by)
        self.emit(losses, if_empty="The fleet has no hosts for Reserver's agents.")
        return EXIT_OK if all(each.survivable for each in losses) else EXIT_NO

    def describe(self, out: TextOutput, result: list[Loss]) -> None:
        if not result:
            return
        by, fatal = self.args.by, [each for each in result if not each.survivable]
        if fatal:
            losses = f"{len(fatal):,} of {humanize.plural(len(result), by)}"
            out.paragraph(f"For {losses}, the loss would strand instances.")
        else:
            out.paragraph(f"The fleet survives the loss of any one {by}.")
        names = self.instance_names({id for each in fatal for id in each.stranded[:_NAMES_SHOWN]})
        rows = [
            {
                by: each.name or f"(no {by})",
                "stranded": f"{'' if each.exact else 'at most '}{len(each.stranded):,}",
                "instances": list_names([names.get(id, id) for id in each.stranded], _NAMES_SHOWN),
            }
            for each in fatal
        ]
        out.table(rows, "Not survivable", wrap=["instances"])


class Rebalance(MoveCommand):
    """Move instances to empty hosts, even the load, or make room.

    Without --live, each running guest that moves restarts. No instance moves
    twice. Exits 3 if a move fails, or if no room can be made.

      reserver rebalance --consolidate --plan
      reserver rebalance --spread --max-moves 20 --live
      reserver rebalance --make-room --resource VCPU=64 --hold
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        aim = parser.add_mutually_exclusive_group(required=True)
        aim.add_argument("--consolidate", action="store_true", help="empty as many hosts as it can")
        aim.add_argument("--spread", action="store_true", help="even the hosts' loads")
        aim.add_argument(
            "--make-room",
            nargs="?",
            const=True,
            metavar="FILE",
            help="make room for the request that the flags below, or this file, describe",
        )
        text = "move no more instances than this"
        parser.add_argument("--max-moves", type=arguments.whole_number, metavar="N", help=text)
        arguments.add_request(parser, without=_NO_BEARING_ON_ROOM)
        self.add_manner(parser, may_hold=True)

    def take_action(self, args: Args) -> int:
        options, request = self.holding(), None
        if isinstance(args.make_room, str):
            if args.file is not None:
                raise BadInput("rebalance: give the request's file only once")
            args.file = args.make_room
        if args.make_room is not None:
            request = arguments.request_from(args)
        elif flag := arguments.request_flag_in(args, without=_NO_BEARING_ON_ROOM):
            raise BadInput(f"{flag} describes a request, so it can be used only with --make-room")
        aim = {"consolidate": args.consolidate, "spread": args.spread, "make_room": request}
        return self.run_moves(self.client.rebalance, max_moves=args.max_moves, **aim, **options)

    def describe(self, out: TextOutput, result: Moves) -> None:
        if self.args.make_room is None or result.moved:
            super().describe(out, result)
        elif result.failed:
            out.paragraph(f"No room was made. {result.failed[0].reason}")
        else:
            out.paragraph("Nothing has to move, because the request fits already.")
        if self.args.consolidate and result.moved and not result.failed:
            hosts = sorted({each.from_ for each in result.moved})
            out.heading(f"That empties {humanize.plural(len(hosts), 'host')}")
            out.paragraph(", ".join(hosts))
