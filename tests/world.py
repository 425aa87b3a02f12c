"""The real workers, ledger, agents and client in one thread, with time and mail under control."""

import contextlib
import dataclasses
import sqlite3
import tempfile
from pathlib import Path

from greenlet import getcurrent

from reserver import conf
from reserver.client import Client
from reserver.compute.agent import Agent
from reserver.compute.journal import Journal
from reserver.errors import Unavailable
from reserver.ledger import migrate, schema
from reserver.ledger.database import Database
from reserver.ledger.store import Ledger
from reserver.model import ids
from reserver.model.specs.host import parse_fleet
from reserver.model.specs.request import FOREIGN_PROJECT, parse_request
from reserver.worker.api import methods
from reserver.worker.execution.runner import Runner
from reserver.worker.hosts import restore
from reserver.worker.hosts.agent_reports import AgentReports
from reserver.worker.operations.admission import NewRequest
from reserver.worker.operations.operations import Loops, Operations
from reserver.worker.runtime.loop import Loop
from reserver.worker.runtime.timeouts import Timeouts
from tests.hypervisor import Hypervisor

_FAST_DISK = "/dev/shm" if Path("/dev/shm").is_dir() else None


def flat(*sizes, **common):
    """A fleet of hosts named a, b, c... with this many VCPU each."""
    return [
        {"name": chr(ord("a") + i), "inventory": {"VCPU": size}, **common}
        for i, size in enumerate(sizes)
    ]


def vcpu(amount=1, **fields):
    return {"resources": {"VCPU": amount}, **fields}


def vm(disk_gb, **fields):
    return {"resources": {"VCPU": 1, "DISK_GB": disk_gb}, **fields}


def pool(disk_gb, **fields):
    return {"name": "nfs", "aggregates": ["shared"], "inventory": {"DISK_GB": disk_gb}, **fields}


class _Store:
    """A ledger that is emptied and used again, since compiling its statements takes a while."""

    idle = []

    def __init__(self):
        self._folder = tempfile.TemporaryDirectory(dir=_FAST_DISK)
        self.file, self.clock = Path(self._folder.name, "ledger.sqlite"), None
        migrate.upgrade(f"sqlite:///{self.file}")
        self.database = Database(f"sqlite:///{self.file}", clock=lambda: self.clock())
        self.statements = Ledger(self.database)._statements
        self.sql = sqlite3.connect(self.file, isolation_level=None)

    def empty(self):
        for table in schema.metadata.tables:
            self.sql.execute(f"DELETE FROM {table}")


class Crash(BaseException):
    """The worker's process dies here."""


@dataclasses.dataclass(eq=False)
class Letter:
    """Orders for a host; once it has obeyed them, its answers on their way back."""

    host: str
    orders: list
    reply: object
    answers: list | None = None


class _Ledger(Ledger):
    """Each write takes a millisecond, and its worker's hooks may cut it short."""

    def __init__(self, world, worker=None):
        super().__init__(world.store.database, world.seconds)
        self._world, self._worker = world, worker
        self._checked, self._statements = True, world.store.statements

    def read(self, query, *args, **kwargs):
        if self._worker and self._worker.cut_off:
            raise Unavailable("the connection was cut")
        return super().read(query, *args, **kwargs)

    def write(self, changes, locked=None):
        worker = self._worker
        self._world.ms += 1
        self._world.before_write(worker)
        if worker and worker.before_write:
            worker.before_write(changes)
        if worker and worker.cut_off:
            raise Unavailable("the connection was cut")
        written = super().write(changes, locked)
        self._world.after_write(worker and worker.name)
        if worker and worker.writes_twice:
            worker.writes_twice = False
            written = super().write(changes, locked)
            self._world.after_write(worker.name)
        if worker and worker.after_write:
            worker.after_write(changes)
        return written


class _SteppedLoop(Loop):
    """It has no thread: a caller who waits for it steps the world."""

    def __init__(self, worker):
        super().__init__(worker.world.seconds)
        self._worker = worker

    def turn(self):
        # One worker may be stepped from within another's flow, to which its own must not return.
        for each in self._live:
            each.parent = getcurrent()
        super().turn()

    def result_of(self, future):
        world = self._worker.world
        world.until(lambda: future.done() or self._worker not in world.workers)
        if not future.done():
            raise Unavailable("the worker died")
        return future.result()


class Worker:
    def __init__(self, world, name, sweep_every):
        self.world, self.name = world, name
        self.paused = self.cut_off = False
        self.writes_twice = False  # as when the connection breaks just after the next commit
        self.before_write = self.after_write = None
        self.ledger = _Ledger(world, self)
        loop = _SteppedLoop(self)
        self.runner = Runner(name, world.settings, world.timeouts, self.ledger, world, loop)
        self.operations = Operations(self.runner)
        loops = Loops(self.operations, self.operations)  # a second loop is as a second worker
        self.api = methods.Api(self.ledger, world.timeouts, lambda: loops, world.settings)
        self.client = Client(self)
        if sweep_every:
            self.runner.loop.spawn(lambda: self.runner.keep_sweeping(sweep_every))

    def call(self, context, method, arguments):
        return methods.call(self.api, context, method, arguments)

    def begin(self, work):
        """Start `work(operations)` without letting anything run. Gives a future."""
        return self.runner.loop.submit(lambda: work(self.operations))

    def die_after(self, state):
        """Crash just after the write that puts a reservation in this state."""

        def hook(changes):
            records = [r for change in changes for r in (*change.inserts, *change.updates)]
            if any(hasattr(r, "goal") and r.state == state for r in records):
                raise Crash

        self.after_write = hook

    def lose_next_race(self):
        """Another writer changes every host just before the next write."""

        def once(_):
            self.before_write = None
            self.world.store.sql.execute("UPDATE hosts SET shape = shape + 1, rev = rev + 1")

        self.before_write = once

    def turn(self):
        try:
            self.runner.loop.turn()
        except Crash:
            self.kill()

    def kill(self):
        self.world.workers.remove(self)
        self.runner.loop.abandon()


class World:
    """`deaf` hosts' orders and `mute` hosts' answers wait in `mail`. `off` hosts hear nothing."""

    def __init__(self, hosts=(), books=None, workers=1, **settings):
        self.ms = 1_800_000_000_000
        self.settings = conf.defaults(**settings)
        self.timeouts = Timeouts.of(self.settings)
        self.store = _Store.idle.pop() if _Store.idle else _Store()
        self.store.clock = self.seconds
        self.ledger = _Ledger(self)
        self.upstream = AgentReports(self.ledger, self.timeouts.late_ms)
        self.hypervisor = Hypervisor()
        self.agents, self.journals, self.books = {}, {}, {}
        self.mail, self.sent = [], []
        self.deaf, self.mute, self.off = set(), set(), set()
        self.workers, self._named = [], 0
        self.admin = Client(Worker(self, "admin", None))
        for _ in range(workers):
            self.add_worker()
        self._report_at = self.ms
        self.add_hosts(hosts, books)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for worker in list(self.workers):
            worker.kill()
        self.store.empty()
        _Store.idle.append(self.store)

    @property
    def client(self):
        return self.workers[0].client

    def seconds(self):
        return (self.ms + 0.5) / 1000

    def add_worker(self, sweep_every=1):
        self._named += 1
        self.workers.append(worker := Worker(self, f"worker-{self._named}", sweep_every))
        return worker

    def add_hosts(self, hosts, books=None):
        """`books` gives some hosts an idea of themselves that differs from the ledger's."""
        self.admin.fleet_import({"hosts": list(hosts)})
        own = {each["name"]: each for each in (*hosts, *(books or ()))}
        for host in parse_fleet({"hosts": list(own.values())}):
            self.books[host.name] = host
            self.restart_agent(host.name, lose_journal=host.name not in self.journals)

    def restart_agent(self, host, lose_journal=False):
        if lose_journal:
            self.journals[host] = Journal(None)
            self.journals[host].location = host
        books = {host: self.books[host]}
        self.agents[host] = Agent(host, books, self.journals[host], self.hypervisor, self.upstream)
        self.off.discard(host)
        self.hypervisor.forget_ended_jobs(host)
        self.agents[host].register()

    def back_up(self):
        backup = sqlite3.connect(":memory:")
        with self.sql() as ledger:
            ledger.backup(backup)
        return backup

    def restore(self, backup):
        """Stop the workers, put the backup back, run `db restored`, and start a new worker."""
        for worker in list(self.workers):
            worker.kill()
        with self.sql() as ledger:
            backup.backup(ledger)
        result = restore.restored(self.ledger)
        self.add_worker()
        return result

    def sql(self):
        return contextlib.nullcontext(self.store.sql)

    def power_off(self, host):
        self.off.add(host)
        self.hypervisor.reboot(host)

    def at_once(self, requests, goal="committed"):
        """Hand the requests to the workers in turn, before any of them can move."""
        for number, raw in enumerate(requests):
            new = [NewRequest(parse_request(raw), id=ids.new())]
            worker = self.workers[number % len(self.workers)]
            worker.begin(lambda ops, new=new: ops.reservations.accept(new, goal))
        self.run()

    def guests(self, host):
        return sorted(each.state for each in self.hypervisor.guests(host))

    def used(self, resource="VCPU"):
        return {host.name: host.used.get(resource, 0) for host in self.admin.host_list()}

    def before_write(self, worker):
        """For a subclass to come between a decision and its write."""

    def after_write(self, writer):
        """For a subclass to look at every write."""

    def send(self, route, orders, reply):
        if route.agent is None:
            reply("no reserver-compute has registered it")
            return
        self.sent += orders
        self.mail.append(Letter(route.agent, orders, reply))

    def deliver(self, letter):
        """Take a letter one leg further."""
        self.mail.remove(letter)
        if letter.answers is not None:
            letter.reply(letter.answers)
        elif letter.host not in self.off:
            answers = self.agents[letter.host].execute(letter.orders)
            self.mail.append(dataclasses.replace(letter, answers=answers))

    def step(self, latest):
        """Do one thing that can be done now; failing that, let time pass, up to `latest`."""
        awake = [each for each in self.workers if not each.paused]
        idle = [(each, each.runner.loop.idle_seconds()) for each in awake]
        busy = [worker for worker, seconds in idle if seconds == 0]
        for worker in busy:
            worker.turn()
        letters = [
            each
            for each in self.mail
            if each.host not in (self.deaf if each.answers is None else self.mute)
        ]
        for letter in letters:
            self.deliver(letter)
        if self._report() or busy or letters:
            return True
        timers = [self.ms + int(seconds * 1000) + 1 for _, seconds in idle if seconds is not None]
        self.ms = max(self.ms, min(latest, self._report_at, *timers))
        return False

    def _report(self):
        due = self.ms >= self._report_at
        if due:
            self._report_at = self.ms + int(self.settings.report_interval * 1000)
        quiet = self.off | self.mute
        agents = [
            agent
            for host, agent in self.agents.items()
            if host not in quiet and (due or agent.wants_report.is_set())
        ]
        for agent in agents:
            agent.report()
        return bool(agents)

    def until(self, condition, seconds=2000):
        latest = self.ms + int(seconds * 1000)
        while not condition():
            assert self.ms < latest, f"still waiting after {seconds} s"
            self.step(latest)

    def run(self, seconds=0):
        """Let this much time pass, and finish all that can be done by then."""
        latest = self.ms + int(seconds * 1000)
        while self.step(latest) or self.ms < latest:
            pass

    def skip(self, seconds):
        """As `run`, but jump over the time in which the ledger has nothing due."""
        tables = [name for name, each in schema.metadata.tables.items() if "due_at" in each.c]
        query = " UNION ALL ".join(f"SELECT min(due_at) FROM {name}" for name in tables)
        latest = self.ms + int(seconds * 1000)
        self.run()
        while self.ms < latest:
            due = [at for (at,) in self.store.sql.execute(query) if at]
            self.ms = max(self.ms, min([latest, *due]))
            self._report()
            self.run(min(1, max(0, latest - self.ms) / 1000))
        self.run()

    def findings(self):
        return self.admin.audit().findings

    def settled(self):
        """Assert that nothing is left to do, and that the ledger and the hosts agree."""
        waiting = [r for r in self.admin.list() if r.waiting]
        assert not waiting, waiting
        assert not self.findings(), self.findings()
        own = (each for each in self.admin.instance_list() if each.project != FOREIGN_PROJECT)
        words = {"paused": "prepared"}
        running = {(i.host, i.id, words.get(i.state, i.state)) for i in own if i.state != "evicted"}
        there = [
            (h, g) for h in self.agents if h not in self.off for g in self.hypervisor.guests(h)
        ]
        guests = sorted((h, g.instance, g.state) for h, g in there)
        assert guests == sorted(running), (guests, running)
        return True
