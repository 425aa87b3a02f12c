"""The entry points of the daemons."""

import argparse
import collections
import contextlib
import ctypes
import functools
import gc
import logging
import os
import platform
import sys
from collections.abc import Iterator
from concurrent import futures

from msgspec.structs import replace

from reserver import conf
from reserver.cmd.command import Parser, print_error
from reserver.compute.driver import open_hypervisor
from reserver.conf import Settings
from reserver.daemon import logs, metrics, serving, threads
from reserver.daemon.threads import Service
from reserver.errors import BadInput, ReserverError
from reserver.model.specs.host import Host, parse_fleet
from reserver.rpc.bus import Bus
from reserver.rpc.callers import Buses

# A daemon creates many small, short-lived objects. With the default thresholds, a worker spends a
# fifth of its time searching them for reference cycles. The oldest generation must still be
# searched often, since every flow that is running at a collection ends up there.
_GC_THRESHOLDS = (50_000, 5, 2)
# glibc gives threads up to eight arenas for each core, and each keeps the most that it ever held.
_M_ARENA_MAX, _ARENAS = -8, 2
# Beside a large call, a single boot waits this long for the interpreter after each of its some
# fifty reads and writes. Python's default is 5 ms.
_SWITCH_SECONDS = 0.002


def worker() -> None:
    with _program("worker", "Serve the RPC API, choose hosts and run the flows.") as parser:
        _run_until_stopped([functools.partial(serving.run_worker, _settings(parser.parse_args()))])


def cleanup() -> None:
    description = "Expire holds, resume the flows of dead workers and repeat unanswered orders."
    with _program("cleanup", description) as parser:
        parser.add_argument("--once", action="store_true", help="make one pass, then exit")
        arguments = parser.parse_args()
        settings = _settings(arguments)
        if arguments.once:
            serving.clean_once(settings)
        else:
            _run_until_stopped([functools.partial(serving.run_cleanup, settings)])


def compute() -> None:
    with _program("compute", "Check claims on this host and manage its guests.") as parser:
        parser.add_argument("--simulate", metavar="FLEET_FILE", help="simulate this file's hosts")
        arguments = parser.parse_args()
        settings = _settings(arguments)
        if arguments.simulate:
            _run_until_stopped(_simulators(arguments.simulate, settings))
        else:
            _run_until_stopped([_real_agent(settings)])


def placement() -> None:
    with _program("placement", "Serve OpenStack's Placement API from the ledger.") as parser:
        settings = _settings(parser.parse_args())
        try:
            from reserver.placement.server.daemon import Daemon
        except ModuleNotFoundError as error:
            raise BadInput(
                f"reserver-placement needs {error.name}; "
                "install Reserver with its `placement` extra"
            ) from None
        gc.set_threshold(*_GC_THRESHOLDS)
        Daemon(settings).run()


def _real_agent(settings: Settings) -> Service:
    driver, bus, name = open_hypervisor(settings), Buses(settings).of(settings.cell), settings.host
    specs, meters = {name: driver.discover(name)}, metrics.AgentMeters(metrics.serve(settings))
    return functools.partial(serving.run_agent, name, specs, driver, bus, settings, meters)


def _simulators(file: str, settings: Settings) -> list[Service]:
    """Return one agent for each message bus that the file's cells use."""
    from reserver.daemon import simulator
    from reserver.importers.files import read_fleet

    buses = Buses(settings)
    by_bus: dict[Bus, dict[str, Host]] = collections.defaultdict(dict)
    for host in (each for each in parse_fleet(read_fleet(file)) if not each.is_pool):
        cell = host.cell or settings.cell
        by_bus[buses.of(cell)][host.name] = replace(host, cell=cell)
    if not by_bus:
        raise BadInput(f"{file}: the file contains no hosts")
    meters = metrics.AgentMeters(metrics.serve(settings))
    return [
        functools.partial(simulator.run, specs, bus, settings, meters)
        for bus, specs in by_bus.items()
    ]


@contextlib.contextmanager
def _program(name: str, description: str) -> Iterator[argparse.ArgumentParser]:
    parser = Parser(prog=f"reserver-{name}", description=description)
    parser.add_argument("--config-file", action="append", default=[], metavar="FILE")
    parser.add_argument("--debug", action="store_true", help="log in more detail")
    code = 0
    try:
        yield parser
    except ReserverError as error:
        print_error(str(error))
        code = error.exit_code
    logging.shutdown()
    sys.stderr.flush()
    # oslo.messaging's threads would keep the process alive while they retry a dead bus.
    os._exit(code)


def _settings(arguments: argparse.Namespace) -> Settings:
    settings = conf.load(*arguments.config_file)
    logs.set_up(settings, debug=arguments.debug)
    return settings


def _run_until_stopped(services: list[Service]) -> None:
    gc.set_threshold(*_GC_THRESHOLDS)
    sys.setswitchinterval(_SWITCH_SECONDS)
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, _ARENAS)
    _serve_calls_on_few_threads()
    threads.run_until_stopped(services)


def _serve_calls_on_few_threads() -> None:
    """oslo.messaging takes its threads from futurist by this name, and has no setting for it.

    That pool starts a thread for each call until it is full, and each idle one wakes every second.
    On a busy machine some hundreds of them keep the interpreter from the work, and their memory
    keeps growing. The standard library's pool starts a thread only when none is idle.
    """
    import futurist

    futurist.ThreadPoolExecutor = futures.ThreadPoolExecutor  # type: ignore[misc,assignment]
