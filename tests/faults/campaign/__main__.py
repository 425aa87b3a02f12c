"""Runs the campaign on one database, prints its figures, and exits 1 if a promise broke."""

import argparse
import collections
import contextlib
import json
import logging
import shutil
import signal
import sqlite3
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import sqlalchemy as sa

from reserver.ledger import migrate
from tests import servers, services
from tests.faults.campaign import checker, faults
from tests.faults.campaign.load import PROJECT_WITH_QUOTA, Load
from tests.faults.campaign.victims import Broker, BusProxy, Daemons
from tests.integration.cloud import until
from tests.proxy import Proxy

LEASE, SETTLE_SECONDS = 2, 90
SETTINGS = {
    "DEFAULT": {"report_interval": 2, "service_down_time": 15},
    "reservation": {"lease": LEASE, "confirm_timeout": 4, "ttl": 20, "grace": 1},
    "cleanup": {"interval": 0.5},
}
RACKS = {f"rack{r}": [f"h{r}-{n}" for n in range(8)] for r in range(3)}
HOSTS = [name for names in RACKS.values() for name in names]
INVENTORY, QUOTA = {"VCPU": 32, "MEMORY_MB": 16384}, {"VCPU": 60, "INSTANCES": 32}
LIMITS = {(f"host:{h}", f":{resource}"): n for h in HOSTS for resource, n in INVENTORY.items()}
LIMITS |= {(f"project:{PROJECT_WITH_QUOTA}", resource): n for resource, n in QUOTA.items()}


class Campaign:
    def __init__(self, stack, folder, options):
        self.options, self.broken, self.samples = options, {}, 0
        broker = stack.enter_context(contextlib.closing(Broker(folder / "broker", options.cluster)))
        database = servers.DATABASES[options.database](folder / "database")
        stack.callback(database.close)
        with ThreadPoolExecutor() as pool:
            for started in [pool.submit(each.start) for each in (broker, database)]:
                started.result()
        migrate.upgrade(database.url)
        self.engine = services.engine(database.url)
        self.cloud = cloud = Daemons(folder, database.url, broker.url, SETTINGS, broker.settings)
        stack.callback(cloud.close)
        # One worker reaches the database through a proxy, and one worker and one agent the bus.
        to_database = stack.enter_context(contextlib.closing(Proxy(database.url)))
        to_bus = [stack.enter_context(contextlib.closing(BusProxy(broker))) for _ in range(2)]
        workers = [{"database": {"connection": to_database.url}}, to_bus[0].settings, None]
        agents = [to_bus[1].settings, None, None]
        self.victims = {
            "worker": [cloud.worker(f"worker{n}", own) for n, own in enumerate(workers)],
            "cleanup": [cloud.cleanup(f"cleanup{n}") for n in range(2)],
            "agent": [
                cloud.agent(rack, [{"name": name, "inventory": INVENTORY} for name in names], own)
                for (rack, names), own in zip(RACKS.items(), agents, strict=True)
            ],
            "database": [database],
            "broker": [broker],
            "database connections": [to_database],
            "bus connections": to_bus,
        }
        cloud.ready(*cloud.processes)
        self.load = Load(cloud.client(), options.seed, len(HOSTS) * INVENTORY["VCPU"])
        self.victims["workers"] = [self.load]
        stack.callback(setattr, self.load, "closed", True)
        self.load.set_quota(QUOTA)

    def run(self):
        options, load, began = self.options, self.load, time.monotonic()

        def enough(count):
            late = time.monotonic() - began > options.seconds
            return late or (
                count >= options.faults and load.counts()["requests"] >= options.requests
            )

        def progress():
            return load.counts()["requests"] * options.faults / max(1, options.requests)

        with self.sampling():
            load.running.set()
            storm = faults.storm(self.victims, options.seed, LEASE, enough, progress)
            say("storm seconds", round(time.monotonic() - began))
            say("faults", len(storm), dict(collections.Counter(each.kind for each in storm)))
            long = sum(each.action == "pause" and each.seconds > LEASE for each in storm)
            say("pauses longer than the lease", long)
            say("seconds to recover from the storm", self.recover())
            self.tally()
            for action, role in faults.MIX if options.drills else ():
                if not self.broken:
                    self.drill(faults.Fault(action, role, 1.5 * LEASE))
            for node in self.victims["broker"][0].nodes if options.cluster else ():
                if not self.broken:
                    self.go_on_without(node)
        if not self.broken:
            with ThreadPoolExecutor(8) as pool:
                load.release_all(pool)
            say("seconds to settle once all is released", self.recover())
        say("samples checked", self.samples)

    def drill(self, fault):
        """One fault alone, under load."""
        self.load.running.set()
        time.sleep(1)
        threading.Timer(0.5, self.load.pause).start()
        began = time.monotonic()
        fault.inflict(self.victims[fault.role][0])
        down = round(time.monotonic() - began, 1)
        say(f"seconds to recover from {fault.kind}", self.recover(), f"(down for {down})")

    def go_on_without(self, node):
        """A node of the cluster is killed under load, and work goes on while it stays down."""
        self.load.running.set()
        time.sleep(1)
        node.stop(kill=True)
        began, wanted = time.monotonic(), self.load.counts()["commits"] + 50
        try:
            until(lambda: self.load.counts()["commits"] >= wanted, SETTLE_SECONDS, "50 commits")
        except TimeoutError as error:
            self.note([f"stalled: {error} while a node was down"])
        say("seconds to 50 commits without a node", round(time.monotonic() - began, 1))
        say("seconds to settle without it", self.recover())
        self.victims["broker"][0].start()

    def recover(self):
        """The seconds until every client has its answer and all is settled. Then checks it all."""
        began = time.monotonic()
        self.load.pause()

        def settled():
            time.sleep(0.1)
            return self.load.is_idle() and not any(
                checker.unsettled(checker.read_ledger(self.engine))
            )

        try:
            until(settled, SETTLE_SECONDS, "every client to be answered and all to settle")
        except TimeoutError as error:
            self.note([f"unsettled: {error}"])
        seconds = round(time.monotonic() - began, 1)
        ledger = checker.read_ledger(self.engine, past=True)
        guests = checker.read_guests(self.cloud.state_path)
        self.note(checker.at_rest(ledger, guests, LIMITS, list(self.load.log)))
        self.note(self.load.errors)
        self.cloud.ready(*self.cloud.processes)  # none may have died by itself
        return seconds

    @contextlib.contextmanager
    def sampling(self):
        done = threading.Event()

        def watch():
            while not done.wait(0.5):
                # The database may be down, or a paused agent may hold its file's lock.
                with contextlib.suppress(sa.exc.DBAPIError, sqlite3.OperationalError):
                    ledger, guests = checker.sample(self.engine, self.cloud.state_path)
                    self.note(checker.at_any_time(ledger, guests, LIMITS))
                    self.samples += 1

        with ThreadPoolExecutor(1) as pool:
            watcher = pool.submit(watch)
            try:
                yield
            finally:
                done.set()
            watcher.result()

    def note(self, findings):
        for each in findings:
            if each not in self.broken and len(self.broken) < 20:
                say("BROKEN", each)
            self.broken[each] = True

    def tally(self):
        say("load", dict(self.load.counts()))
        ledger = checker.read_ledger(self.engine, past=True)
        rows = ledger["reservations"]
        ends = collections.Counter(f"{r['kind']} {r['cause'] or r['state']}" for r in rows)
        say("outcomes", dict(sorted(ends.items())))
        evicted = (i for i in (*ledger["instances"], *ledger["ended"]) if i["state"] != "running")
        reasons = (each["reason"] or "" for each in evicted)
        words = ("took its place", "its time was up", "was cancelled")
        say("evictions", dict(collections.Counter(w for r in reasons for w in words if w in r)))


def say(name, *values):
    print(f"{name}:", *values, flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults.campaign", description=__doc__)
    parser.add_argument("database", choices=servers.DATABASES)
    parser.add_argument("--cluster", action="store_true", help="three nodes of RabbitMQ, not one")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--requests", type=int, default=10_000, help="at least this many")
    parser.add_argument("--faults", type=int, default=150, help="at least this many")
    parser.add_argument("--seconds", type=float, default=3600, help="cut the storm short")
    parser.add_argument("--drills", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that its servers end too
    folder = Path(tempfile.mkdtemp(prefix="reserver-campaign-"))
    folder.chmod(0o711)  # the servers' accounts must reach their folders
    logging.basicConfig(filename=folder / "clients.log", format="%(asctime)s %(message)s")
    say("campaign", options.database, f"seed {options.seed}", f"in {folder}")
    with contextlib.ExitStack() as stack:
        campaign = Campaign(stack, folder, options)
        try:
            campaign.run()
        finally:
            (folder / "told.json").write_text(json.dumps(list(campaign.load.log)))
    say("broken promises", len(campaign.broken))
    if campaign.broken:
        return f"The logs and the data are kept in {folder}"
    shutil.rmtree(folder, ignore_errors=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
