"""A simulating agent. It is named after its first host, and its guests are in its state folder."""

import contextlib
import fcntl
import os
import shutil
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

from reserver.compute.simulated import SimulatedDriver
from reserver.conf import Settings
from reserver.daemon import metrics, serving
from reserver.model import ids
from reserver.model.messages.orders import Report, ReportReply
from reserver.model.specs.host import Host
from reserver.rpc.background import keep_trying
from reserver.rpc.bus import Bus
from reserver.rpc.callers import BusReporter

_PREFIX = "simulated-"
_ASK_SECONDS = 5


def run(
    specs: Mapping[str, Host],
    bus: Bus,
    settings: Settings,
    meters: metrics.AgentMeters,
    stop: threading.Event,
) -> None:
    first = next(iter(specs))
    name, replies = _PREFIX + first, list[ReportReply]()
    folder = settings.agent_path(name)
    if set(folder.parent.glob(f"{_PREFIX}*")) - {folder} and not _has_guests(folder):
        # Its first host may have been renamed, or may not always have been the first.
        ask, question = (
            BusReporter(bus, _ASK_SECONDS).report,
            Report(first, None, location=ids.new()),
        )
        if not keep_trying(lambda: replies.extend(ask(name, [question])), stop):
            return
        earlier = [*filter(None, [replies[0].former_name]), *list(specs)[1:]]
        _take_over(folder, [settings.agent_path(_PREFIX + each) for each in earlier])
    driver = SimulatedDriver(folder)
    with _locked(folder, fcntl.LOCK_SH):
        serving.run_agent(name, specs, driver, bus, settings, meters, stop)


def _has_guests(folder: Path) -> bool:
    if not folder.is_dir():
        return False
    with contextlib.closing(SimulatedDriver(folder)) as driver:
        return bool(driver.hosts())


def _take_over(folder: Path, earlier: list[Path]) -> None:
    """Move the first of these folders that has guests, and that no simulator is using."""
    for each in filter(_has_guests, earlier):
        with contextlib.suppress(BlockingIOError), _locked(each, fcntl.LOCK_EX | fcntl.LOCK_NB):
            shutil.rmtree(folder, ignore_errors=True)
            each.rename(folder)
            return


@contextlib.contextmanager
def _locked(folder: Path, how: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)
