"""`reserver top`: the overview, kept up to date on a terminal."""

import contextlib
import os
import queue
import select
import signal
import sys
import termios
import threading
import tty
from argparse import ArgumentParser
from collections.abc import Callable, Iterator

from reserver.cmd import arguments
from reserver.cmd.command import Args, Command
from reserver.cmd.output import dashboard
from reserver.cmd.output.terminal import Screen
from reserver.errors import BadInput, Unavailable
from reserver.model.messages.results import Overview

_TICK_SECONDS = 0.1
_LONGEST_INTERVAL = 86400
# An answer this late is worth a word, so that old figures do not pass for new.
_LATE_SECONDS = 5

StateChange = Overview | Exception


class Top(Command):
    """Watch reservations, capacity, hosts and what is stuck.

    Press q to quit. In a pipe, or with --once or -f, it prints one frame.
    """

    view = Overview
    formats = ("table", "json", "yaml")

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "--interval",
            type=arguments.duration,
            default=2,
            metavar="TIME",
            help="the pause between looks; the default is 2s",
        )
        parser.add_argument("--once", action="store_true", help="print one frame and exit")

    def take_action(self, args: Args) -> None:
        if not _TICK_SECONDS <= args.interval <= _LONGEST_INTERVAL:
            raise BadInput(f"--interval: expected from 0.1s to 1d, got {args.interval:g}s")
        drawable = sys.stdout.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")
        if args.once or args.format != "table" or args.column or not drawable:
            self.emit(self.client.overview())
            return
        with (
            contextlib.suppress(KeyboardInterrupt),
            _looking(self.client.overview, args.interval) as news,
            _keyboard() as quits,
        ):
            _watch(news, quits, args.interval)

    def describe(self, screen: Screen, result: Overview) -> None:
        dashboard.draw(screen, result)


def _watch(
    news: queue.SimpleQueue[StateChange], quits: Callable[[], bool], interval: float
) -> None:
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    console = Console(file=sys.stdout)
    latest: Overview | None = None
    problem, drawn, waited = None, None, 0.0
    with Live(console=console, screen=True, auto_refresh=False) as live:
        while not quits():
            waited += _TICK_SECONDS
            while not news.empty():
                item, waited = news.get(), 0
                if isinstance(item, Overview):
                    latest, problem = item, None
                elif isinstance(item, Unavailable):
                    problem = str(item)
                else:
                    raise item
            if waited > interval + _LATE_SECONDS:
                problem = problem or "the answer is late"
            if drawn != (drawn := (latest, problem, console.size)):
                frame = _frame(latest, problem, console.height, interval)
                live.update(Text.from_ansi(frame, no_wrap=True, overflow="crop"), refresh=True)


def _frame(latest: Overview | None, problem: str | None, height: int, interval: float) -> str:
    screen = Screen(sys.stdout)
    if problem:
        old = " The figures below are old." if latest else ""
        screen.say(f"No answer: {problem.rstrip('.')}. Still trying.{old}", style="bold red")
    elif latest is None:
        screen.say("Connecting...")
    if latest:
        dashboard.draw(screen, latest, height - 1)
    screen.keep(height - 1, pad=True)
    screen.say(f"reserver top, every {interval:g}s; q quits", style="dim")
    return screen.text().removesuffix("\n")


@contextlib.contextmanager
def _looking(
    look: Callable[[], Overview], interval: float
) -> Iterator[queue.SimpleQueue[StateChange]]:
    """Looks on a thread of its own, so that the keys work while the ledger does not answer."""
    news: queue.SimpleQueue[StateChange] = queue.SimpleQueue()
    stop = threading.Event()

    def run() -> None:
        while not stop.is_set():
            try:
                news.put(look())
            except Exception as error:
                news.put(error)
            stop.wait(interval)

    thread = threading.Thread(target=run, name="top", daemon=True)
    thread.start()
    try:
        yield news
    finally:
        stop.set()
        thread.join(1)


@contextlib.contextmanager
def _keyboard() -> Iterator[Callable[[], bool]]:
    """Gives a function that waits one tick, and says whether q was pressed."""
    keys = [sys.stdin.fileno()] if sys.stdin and sys.stdin.isatty() else []

    def quits() -> bool:
        ready = select.select(keys, [], [], _TICK_SECONDS)[0]
        return any(b"q" in (os.read(each, 1024).lower() or b"q") for each in ready)

    with contextlib.ExitStack() as undo:
        # A plain `kill` must restore the terminal too.
        before = signal.signal(signal.SIGTERM, signal.default_int_handler)
        undo.callback(signal.signal, signal.SIGTERM, before)
        for each in keys:
            undo.callback(termios.tcsetattr, each, termios.TCSAFLUSH, termios.tcgetattr(each))
            tty.setcbreak(each, termios.TCSANOW)
        yield quits
