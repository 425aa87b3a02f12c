"""The command that boots a whole file of requests."""

from argparse import ArgumentParser

from reserver.cmd.command import Args, Command
from reserver.cmd.output import humanize
from reserver.cmd.output.progress import progress_bar
from reserver.cmd.output.terminal import Screen
from reserver.importers import files
from reserver.model.messages.results import Replayed


class Replay(Command):
    """Boot each request of a JSON Lines file, in order.

    Every line is checked before the first is sent. Refusals are counted and do
    not stop it. Requests that have keys are not doubled by a second replay.
    """

    view = Replayed

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "file", metavar="FILE", help="one request on each line, or - for standard input"
        )

    def take_action(self, args: Args) -> None:
        requests = files.read_requests(args.file)
        with progress_bar("Booting", len(requests)) as progress:
            result = self.client.replay(requests, progress=progress)
        self.emit(result)
        self.note_if_simulated()

    def describe(self, screen: Screen, result: Replayed) -> None:
        screen.say(
            f"{humanize.counted(result.requests, 'request')}: "
            f"{result.committed:,} committed, {result.reverted:,} reverted."
        )
        if result.reverted:
            screen.say("To see which: reserver list --state reverted")
