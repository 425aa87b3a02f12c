"""The command that boots a whole file of requests."""

import contextlib
import sys
from argparse import ArgumentParser
from collections.abc import Callable, Iterator

from reserver.cmd import wording
from reserver.cmd.command import Args, Command
from reserver.cmd.screen import Screen
from reserver.fleet import files
from reserver.model.views import Replayed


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
            f"{wording.counted(result.requests, 'request')}: "
            f"{result.committed:,} committed, {result.reverted:,} reverted."
        )
        if result.reverted:
            screen.say("To see which: reserver list --state reverted")


@contextlib.contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[int], None] | None]:
    """A bar on standard error if that is a terminal, and the function that moves it."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import console, progress

    with progress.Progress(
        *progress.Progress.get_default_columns(),
        progress.MofNCompleteColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    ) as bar:
        task = bar.add_task(title, total=total)
        yield lambda done: bar.update(task, completed=done)
