"""`reserver demo`: runs seven real scenarios, and checks each outcome before it prints it."""

import contextlib
import multiprocessing
import signal
import tempfile
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import tenacity

from reserver import conf
from reserver.client import Client, Reservation
from reserver.cmd.output.humanize import to_the_minute
from reserver.compute.simulated import SimulatedDriver
from reserver.conf import Settings
from reserver.errors import ReserverError
from reserver.model.states import ENDED
from reserver.rpc.embedded import Embedded, ReadOnlyChannel

_HOSTS = ("node-1", "node-2", "node-3")
_INVENTORY = {"VCPU": 16, "MEMORY_MB": 65536}
_SIZE = {"VCPU": 2, "MEMORY_MB": 4096}
_GPU, _GPUS = {"VGPU": 1}, 2  # Only the first host has them.
_HOUR_SECONDS = 3600
_SHORT_SECONDS = 1  # the length of the hold that expires, and of the killed worker's lease
_TIMEOUT_SECONDS = 60


class _UnexpectedOutcome(ReserverError):
    """A step of the demo did not end as it should."""


def run() -> None:
    with tempfile.TemporaryDirectory(prefix="reserver-demo-") as name:
        folder = Path(name)
        print(f"A throwaway ledger with {len(_HOSTS)} simulated hosts: no real guest is started.")
        with Client(Embedded(_settings(folder, "main"))) as client:
            first, *others = ({"name": host, "inventory": _INVENTORY} for host in _HOSTS)
            first["inventory"] = _INVENTORY | {"VGPU": _GPUS}
            client.fleet_import({"hosts": [first, *others]})
            _boot(client)
            _race(client)
            _expire(client)
        # No other worker is running now, so none can take over before the kill.
        _kill_a_worker(folder)
        with Client(Embedded(_settings(folder, "survivor"))) as client:
            _take_over(client)
            _book(client)
            _evict(client)
            _audit(client)


def _boot(client: Client) -> None:
    _print_heading("1. A boot: reserve in the ledger, confirm on the host, commit")
    boot = client.boot(_request("web"))
    _print_history(boot)
    _print(f"web is running on {_running_on(boot)}.")


def _race(client: Client) -> None:
    names = [f"db-{number}" for number in range(1, len(_HOSTS) + 2)]
    _print_heading(
        f"2. {len(names)} boots at once that must not share a host, on {len(_HOSTS)} hosts"
    )
    barrier = threading.Barrier(len(names))

    def boot(name: str) -> Reservation:
        barrier.wait()
        return client.boot(_request(name, group={"name": "db", "policy": "anti-affinity"}))

    with ThreadPoolExecutor(len(names)) as pool:
        boots = list(pool.map(boot, names))
    hosts = {each.key: _running_on(each) for each in boots if each.cause != "no-capacity"}
    _expect(sorted(hosts.values()) == sorted(_HOSTS), "one member on each host", hosts)
    for each in boots:
        if each.key in hosts:
            _print(f"{each.key} is running on {hosts[each.key]}.")
        else:
            _print(f"{each.key} is rejected: {each.reason}")


def _expire(client: Client) -> None:
    _print_heading("3. A hold that nobody commits")
    before = _vcpus(client)
    hold = client.reserve(_request("forgotten"))
    _expect(hold.state == "reserved", "a hold", hold.reason)
    during = _vcpus(client)
    # The hold is shortened only now, so that it cannot expire before it has been measured.
    _print(f"The demo shortens the hold to {_SHORT_SECONDS} s, so that you need not wait.")
    client.extend(hold.id, _SHORT_SECONDS)
    ended = _wait_until_ended(client, hold.id)
    _print_history(ended)
    _expect(ended.cause == "expired", "the hold to expire", ended.state)
    counts = (before, during, _vcpus(client))
    _expect(counts == (before, before + _SIZE["VCPU"], before), "its room to come back", counts)
    _print("VCPUs in use: {} before, {} while held, {} afterwards.".format(*counts))


def _kill_a_worker(folder: Path) -> None:
    _print_heading("4. A worker is killed in the middle of a boot")
    settings = _settings(folder, "doomed", lease=_SHORT_SECONDS)
    with _hanging_worker(settings) as worker, Client(ReadOnlyChannel(settings)) as reader:
        state = reader.show("phoenix").state
        _expect(state == "confirming", "the boot to be confirming", state)
        _print(f"Process {worker.pid} is booting phoenix, and its hypervisor call hangs.")
        worker.kill()
        worker.join()
        _expect(worker.exitcode == -signal.SIGKILL, "death by SIGKILL", worker.exitcode)
        _print(f"Killed it with SIGKILL while the boot was {state}. Another worker starts.")


@contextlib.contextmanager
def _hanging_worker(settings: Settings) -> Iterator[multiprocessing.process.BaseProcess]:
    context = multiprocessing.get_context("spawn")
    parent_end, child_end = context.Pipe()
    worker = context.Process(target=_boot_and_hang, args=(settings, child_end))
    worker.start()
    try:
        child_end.close()
        with contextlib.suppress(EOFError):
            message = "nothing"
            message = parent_end.recv() if parent_end.poll(_TIMEOUT_SECONDS) else message
        _expect(message == "hanging", "the worker to reach its hypervisor", message)
        yield worker
    finally:
        worker.kill()
        worker.join()
        parent_end.close()


def _boot_and_hang(settings: Settings, parent: Connection) -> None:
    """The child process: an ordinary embedded worker, on a hypervisor that never answers."""

    def hang(*_: object) -> None:
        parent.send("hanging")
        parent.poll(None)  # returns only if the parent has died
        signal.raise_signal(signal.SIGKILL)

    warnings.simplefilter("ignore")  # the libraries' warnings are no part of the demo
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C the parent ends it
    with mock.patch.object(SimulatedDriver, "prepare", hang), Client(Embedded(settings)) as client:
        client.boot(_request("phoenix"))


def _take_over(client: Client) -> None:
    boot = _wait_until_ended(client, "phoenix")
    _print_history(boot)
    details = [event.detail for event in boot.history]
    _expect(any("taken over" in each for each in details), "a takeover", details)
    _expect(len(boot.claims) == 1, "the dead worker's claim to be used", boot.claims)
    _print(f"phoenix is running on {_running_on(boot)}. The request was not sent again.")


def _book(client: Client) -> None:
    _print_heading("5. A booking of both GPUs for tomorrow, and a second that wants them too")
    request, duration = {"resources": _GPU, "count": _GPUS}, 8 * _HOUR_SECONDS
    first = client.booking_create("training", request, start="+1d", duration=duration)
    _expect(first.state == "upcoming", "a booking", first.reason)
    _print(
        f"training has them from {to_the_minute(first.start)} to {to_the_minute(first.end)} UTC."
    )
    second = client.booking_create("class", request, start=first.start, duration=duration)
    _expect(second.state == "refused", "the same window to be refused", second.state)
    _print("class asks for the same window, and is refused.")
    second = client.booking_create("class", request, start="earliest", duration=48 * _HOUR_SECONDS)
    _expect(second.start == first.end, "the second to follow the first", second.start)
    _print(f"It asks for the earliest two days, and gets them from {to_the_minute(second.start)}.")


def _evict(client: Client) -> None:
    _print_heading("6. Pre-emptible work borrows the GPUs, and yields one to an urgent boot")
    spot = client.boot(_request("spot", resources=_GPU, count=_GPUS, preemptible=True))
    states = [each.state for each in spot.instances]
    _expect(states == ["running"] * _GPUS, "the booked GPUs to be lent", spot.reason or states)
    _print(f"{' and '.join(each.name for each in spot.instances)} are running, one on each GPU.")
    urgent = client.boot(_request("urgent", resources=_GPU, lifetime=_HOUR_SECONDS))
    _print_history(urgent)
    _print(f"urgent is running on {_running_on(urgent)}, and its hour ends before the booking.")
    evicted = client.instance_list(state="evicted")
    _expect(len(evicted) == 1, "one instance to be evicted", evicted)
    _expect(urgent.id in str(evicted[0].reason), "urgent to take its place", evicted[0].reason)
    _print(f"{evicted[0].name}: {evicted[0].reason}.")


def _audit(client: Client) -> None:
    _print_heading("7. An audit of every counter against its claims")
    findings = client.audit().findings
    _expect(not findings, "a clean audit", findings)
    running = client.instance_list(state="running")
    _print(
        f"Nothing is wrong: {len(running)} instances are running, and use {_vcpus(client)} VCPUs."
    )
    print("\nThe hosts were simulated; the ledger, the flows and the kill were real.")


def _settings(folder: Path, name: str, lease: float = 15) -> Settings:
    return conf.defaults(state_path=folder, host=name, lease=lease)


def _request(key: str, **fields: Any) -> dict[str, Any]:
    return {"key": key, "resources": _SIZE, **fields}


def _vcpus(client: Client) -> int:
    return sum(host.used["VCPU"] for host in client.host_list())


@tenacity.retry(
    retry=tenacity.retry_if_exception_type(_UnexpectedOutcome),
    wait=tenacity.wait_fixed(0.05),
    stop=tenacity.stop_after_delay(_TIMEOUT_SECONDS),
    reraise=True,
)
def _wait_until_ended(client: Client, id: str) -> Reservation:
    found = client.show(id)
    _expect(found.state in ENDED and not found.waiting, f"{id} to end", found.state)
    return found


def _running_on(boot: Reservation) -> str:
    states = [boot.state, *(each.state for each in boot.instances)]
    _expect(states == ["committed", "running"], f"{boot.key} to run", boot.reason or states)
    return str(boot.instances[0].host)


def _expect(condition: bool, wanted: str, found: object) -> None:
    if not condition:
        raise _UnexpectedOutcome(f"the demo failed: expected {wanted}, but found {found}")


def _print_history(reservation: Reservation) -> None:
    width = max(len(event.by) for event in reservation.history)
    for event in reservation.history:
        _print(f"  {event.at[11:-1]}  {event.state:10}  {event.by:{width}}  {event.detail}")


def _print_heading(text: str) -> None:
    print(f"\n{text}", flush=True)


def _print(text: str) -> None:
    print(f"   {text}", flush=True)
