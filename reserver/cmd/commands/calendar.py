"""`reserver calendar`."""

from argparse import ArgumentParser

from reserver.cmd import arguments
from reserver.cmd.command import Args, Command
from reserver.cmd.output import calendar
from reserver.cmd.output.terminal import TextOutput
from reserver.model.messages.time_results import Calendar


class Show(Command):
    """Draw bookings, maintenance and free room over time.

    Free room is what could still be booked on the hosts that are up now. It
    includes the room of pre-emptible instances. The times shown are in UTC.

      reserver calendar
      reserver calendar --from 2027-01-04 --to 2027-01-06 -f json
    """

    view = Calendar
    formats = ("table", "json", "yaml")

    def add_arguments(self, parser: ArgumentParser) -> None:
        arguments.add_span(parser, "now", "a week after the start")

    def take_action(self, args: Args) -> None:
        self.emit(self.client.calendar(**arguments.span_from(args)))

    def describe(self, out: TextOutput, result: Calendar) -> None:
        calendar.draw(out, result)
