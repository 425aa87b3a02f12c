"""`reserver top`: the overview, kept up to date on a terminal."""

import contextlib
import os
import select
import signal
import sys
import termios
import threading
import time
import tty
from argparse import ArgumentParser
from collections.abc import Callable, Iterator

from reserver.cmd import arguments
from reserver.cmd.command import Args, Command
from reserver.cmd.output import dashboard
from reserver.cmd.output.terminal import TextOutput
from reserver.errors import BadInput, Unavailable
from reserver.model.messages.results import Overview

_TICK_SECONDS = 0.1
_MAX_INTERVAL = 86400
# An answer that is this late is pointed out, so that old figures are not taken for new ones.
_LATE_SECONDS = 5


class Top(Command):
    """Watch reservations, capacity, hosts and what is stuck.

    Press q to quit. In a pipe, or with --once or -f, it prints one frame.
    """

    view = Overview
    formats = ("table", "json", "yaml")

    def add_arguments(self, parser: ArgumentParser) -> None:
        arguments.add_duration(
            parser, "--interval", "the refresh interval, 2s by default", default=2
        )
        parser.add_argument("--once", action="store_true", help="print one frame and exit")

    def take_action(self, args: Args) -> None:
        if not _TICK_SECONDS <= args.interval <= _MAX_INTERVAL:
            raise BadInput(f"--interval: expected from 0.1s to 1d, got {args.interval:g}s")
        drawable = sys.stdout.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")
        if args.once or args.format != "table" or args.column or not drawable:
            self.emit(self.client.overview())
            return
        poller = _Poller(self.client.overview, args.interval)
        poller.start()
        with contextlib.suppress(KeyboardInterrupt), contextlib.closing(poller):
            _watch(poller)

    def describe(self, out: TextOutput, result: Overview) -> None:
        dashboard.draw(out, result)


class _Poller(threading.Thread):
    """Fetches the overview in the background, so that the keys work while the ledger is slow."""

    def __init__(self, fetch: Callable[[], Overview], interval: float) -> None:
        super().__init__(name="top", daemon=True)
        self._fetch, self.interval = fetch, interval
        self._closed = threading.Event()
        self._answered_at = time.monotonic()
        self._error: Exception | None = None
        self.overview: Overview | None = None

    def run(self) -> None:
        while not self._closed.is_set():
            try:
                self.overview, self._error = self._fetch(), None
            except Exception as error:
                self._error = error
                if not isinstance(error, Unavailable):
                    return
            self._answered_at = time.monotonic()
            self._closed.wait(self.interval)

    def problem(self) -> str | None:
        """Return why the overview is out of date, or raise the error that ended the polling."""
        if isinstance(error := self._error, Unavailable):
            return str(error)
        if error:
            raise error
        late = time.monotonic() - self._answered_at > self.interval + _LATE_SECONDS
        return "the update is taking longer than usual" if late else None

    def close(self) -> None:
        self._closed.set()
        self.join(1)


def _watch(poller: _Poller) -> None:
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    console = Console(file=sys.stdout)
    live, drawn = Live(console=console, screen=True, auto_refresh=False), None
    with _keyboard() as quit_pressed, live:
        while not quit_pressed():
            latest, problem = poller.overview, poller.problem()
            if drawn != (latest, problem, console.size):
                drawn = (latest, problem, console.size)
                frame = _frame(latest, problem, console.height, poller.interval)
                live.update(Text.from_ansi(frame, no_wrap=True, overflow="crop"), refresh=True)


def _frame(latest: Overview | None, problem: str | None, height: int, interval: float) -> str:
    out = TextOutput(sys.stdout)
    if problem:
        old = " The figures below are old." if latest else ""
        out.paragraph(f"No answer: {problem.rstrip('.')}. Still trying.{old}", style="bold red")
    elif latest is None:
        out.paragraph("Connecting...")
    if latest:
        dashboard.draw(out, latest, height - 1)
    out.set_height(height - 1)
    out.paragraph(f"reserver top, every {interval:g}s; q quits", style="dim")
    return out.text().removesuffix("\n")


@contextlib.contextmanager
def _keyboard() -> Iterator[Callable[[], bool]]:
    """Yield a function that waits briefly for a key, and returns whether q was pressed."""
    keys = [sys.stdin.fileno()] if sys.stdin and sys.stdin.isatty() else []

    def quit_pressed() -> bool:
        ready = select.select(keys, [], [], _TICK_SECONDS)[0]
        # The end of input counts as q.
        return any(b"q" in (os.read(each, 1024).lower() or b"q") for each in ready)

    with contextlib.ExitStack() as undo:
        # A plain `kill` must restore the terminal too.
        before = signal.signal(signal.SIGTERM, signal.default_int_handler)
        undo.callback(signal.signal, signal.SIGTERM, before)
        for each in keys:
            undo.callback(termios.tcsetattr, each, termios.TCSAFLUSH, termios.tcgetattr(each))
            tty.setcbreak(each, termios.TCSANOW)
        yield quit_pressed
