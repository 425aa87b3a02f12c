"""The `booking` commands."""

from argparse import ArgumentParser

from reserver.cmd import arguments
from reserver.cmd.command import EXIT_NO, EXIT_OK, Args, Command, print_note
from reserver.cmd.output import windows
from reserver.cmd.output.terminal import TextOutput
from reserver.model.messages.results import BOOKING_STATES
from reserver.model.messages.time_results import Booking
from reserver.model.specs.booking import NOT_BOOKED

_WITHOUT = ("name", *NOT_BOOKED)  # A booking's own name is an argument.


class _BookingCommand(Command):
    view = Booking

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("name", metavar="NAME", help="the booking's name")
        parser.add_argument("--project", help="the project that it belongs to")

    def describe(self, out: TextOutput, result: Booking) -> None:
        windows.show_booking(out, result)


class Create(_BookingCommand):
    """Hold slots of a request's size for a window of time.

    It has --count slots. Their hosts serve other work until the start.
    Exits 3, with the reason and the first window that fits, if it is refused.

      reserver booking create class --resource VCPU=2 --count 20 --start +1d --for 3h
      reserver booking create train --file request.json --start earliest --for 2d
      reserver boot --booking class
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("booking_name", metavar="NAME", help="a name within its project")
        arguments.add_window(parser, "when it starts, or 'earliest' for the first time that fits")
        arguments.add_request(parser, without=_WITHOUT)

    def take_action(self, args: Args) -> int:
        request = arguments.request_from(args)
        result = self.client.booking_create(
            args.booking_name, request, start=args.start, end=args.end, duration=args.duration
        )
        self.emit(result)
        return EXIT_NO if result.state == "refused" else EXIT_OK


class List(Command):
    """List the bookings by their starts, including past ones."""

    view = Booking

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--project", help="only those of this project")
        parser.add_argument(
            "--state",
            choices=BOOKING_STATES,
            metavar="STATE",
            help=f"only those in this state, which is one of {', '.join(BOOKING_STATES)}",
        )

    def take_action(self, args: Args) -> None:
        note = "No booking matches."
        if not (args.project or args.state):
            note = "No bookings yet. To make one, see: reserver booking create --help"
        found = self.client.booking_list(project=args.project)
        self.emit([each for each in found if args.state in (None, each.state)], if_empty=note)

    def describe(self, out: TextOutput, result: list[Booking]) -> None:
        windows.list_bookings(out, result)


class Show(_BookingCommand):
    """Show a booking, its hosts and how many slots are used."""

    def take_action(self, args: Args) -> None:
        self.emit(self.client.booking_show(args.name, project=args.project))


class Extend(_BookingCommand):
    """Give a booking a later end.

    The instances that would have ended with it are extended too.
    Exits 3, with the reason, if its room is promised to other work by then.

      reserver booking extend class --end +6h
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        super().add_arguments(parser)
        arguments.add_when(parser, "--end", "its new end", required=True)

    def take_action(self, args: Args) -> None:
        self.emit(self.client.booking_extend(args.name, end=args.end, project=args.project))


class Cancel(_BookingCommand):
    """Give up a booking, and evict the instances in its slots."""

    def take_action(self, args: Args) -> None:
        self.note_if_slow("its guests to shut down")
        result = self.client.booking_cancel(args.name, project=args.project)
        self.emit(result)
        if result.state != "cancelled":
            print_note(f"There was nothing to cancel, because the booking is {result.state}.")
