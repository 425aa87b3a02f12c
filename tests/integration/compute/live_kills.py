"""kill -9 of the worker, either agent or either libvirtd at each step of a real live move."""

import contextlib
import threading

import psutil

from reserver.errors import Unavailable
from tests.integration.cloud import until
from tests.integration.compute import two_hosts
from tests.integration.daemon import trapped

MOMENTS = ["reserved", "check", "receive", "committed", "copying", "migrate", "end_migration"]
MOMENTS += ["arrived", "drop"]
VICTIMS = ["worker", "source agent", "destination agent", "source libvirtd", "destination libvirtd"]


@contextlib.contextmanager
def running(folder):
    settings = {"reservation": {"lease": 1, "confirm_timeout": 8}}
    settings["DEFAULT"] = {"report_interval": 1, "service_down_time": 20}
    with two_hosts.running(folder, settings, migration_bandwidth=2) as site:
        site.instance = site.boot()
        yield site


def moves(site):
    return [each for each in site.client.list() if each.kind == "live-move"]


def begin(site):
    def send():
        with contextlib.suppress(Unavailable):
            assert site.client.instance_move(site.instance, live=True, wait=False).failed == ()

    # The call may never be answered, so nothing waits for it.
    threading.Thread(target=send, daemon=True).start()


def check_end(site, earlier):
    """The guest runs exactly once, where the ledger says, and has never been restarted."""

    def ended():
        return [each for each in moves(site)[earlier:] if not each.waiting]

    (move,) = until(ended, what="the move to settle")
    shown = site.client.instance_show(site.instance)
    assert (shown.state, site.guests()) == ("running", [(shown.host, "running")])
    assert (site.boots(site.instance), site.client.audit().findings) == (1, ())
    return move, shown.host


def move_and_kill(site, victim, moment):
    source, earlier = site.client.instance_show(site.instance).host, len(moves(site))
    (destination,) = site.hosts.keys() - {source}
    name = source if victim.startswith("source") else destination
    if victim.endswith("libvirtd"):
        host, process = site.hosts[name], psutil.Process(site.hosts[name].pid)
        trapped.doom(site.cloud.folder, process.pid, site.instance, moment)
        begin(site)
        until(lambda: not process.is_running(), what="libvirtd to be killed")
        host.stop()
        host.start()
    else:
        doomed = site.worker if victim == "worker" else site.agents[name]
        doomed.doom(site.instance, moment)
        begin(site)
        doomed.restart_once_killed()
        site.cloud.ready(doomed)
    move, host = check_end(site, earlier)
    assert host == destination or victim.endswith("libvirtd"), move
