"""A seeded storm of faults on the real worker, ledger, cleanup and agent code.

python -m tests.faults.simulation FIRST_SEED [HOW_MANY]
"""

import collections
import contextlib
import dataclasses
import functools
import gc
import logging
import random
import sys
from unittest import mock

from flows.engine import Engines
from reserver.errors import BadInput, NotFound, Refused, Unavailable
from reserver.model import ids
from reserver.model.request import Request, parse_request
from reserver.worker import archive, inventory, queries
from tests.faults.promises import Broken, Promises, require
from tests.world import Crash, World, flat, vcpu

SETTINGS = {"ttl": 12, "confirm_timeout": 4, "lease": 2, "report_interval": 6}
SETTINGS |= {"service_down_time": 15, "archive_after": 5, "per_host": 1}
CAPACITY = {"a": 4, "b": 4, "c": 3}
GROUPS = [{"name": "apart", "policy": "anti-affinity"}, {"name": "together", "policy": "affinity"}]
TICKS = 220

# Compiling a flow takes longer than running a dozen, and an idle engine keeps nothing.
_engines = functools.cache(Engines)


class AgentCrash(BaseException):
    pass


class Post:
    """Between agents and the ledger: calls are lost, repeated late, and answered late."""

    def __init__(self, storm, real):
        self._storm, self._real, self.sent = storm, real, []
        self._delaying = False

    def register(self, agent, reports):
        return self._carry(self._real.register, agent, reports)

    def report(self, agent, reports):
        standings = self._carry(self._real.report, agent, reports)
        if self._storm.chance(0.2) and not self._delaying:
            self._delaying, asked = True, self._storm.agents[agent]
            try:
                for _ in range(12):
                    self._storm.tick()
            finally:
                self._delaying = False
            if self._storm.agents[agent] is not asked or agent in self._storm.off:
                raise Unavailable("the agent that asked is gone")
        return standings

    def _carry(self, call, agent, reports):
        self.sent.append(functools.partial(call, agent, reports))
        if self._storm.chance(0.1):
            raise Unavailable("the call was lost")
        standings = call(agent, reports)
        if self._storm.chance(0.1):
            raise Unavailable("the reply was lost")
        return standings


class Storm(World):
    def __init__(self, seed):
        self.random, self.raging = random.Random(seed), False
        self.promises = Promises(self, CAPACITY)
        self.seen, self.calls, self.fenced = collections.Counter(), [], set()
        super().__init__(workers=0, strategy=self.random.choice(["spread", "pack"]), **SETTINGS)
        self.upstream = Post(self, self.upstream)
        self.add_hosts(flat(*CAPACITY.values()))
        self.admin.quota_set("default", {"VCPU": 10})
        self.archives = self.random.random() < 0.25
        self.start_was_broken = False
        # Each seed has a climate of its own: a few kinds of fault, often, bite harder than all.
        work = {self.turn: 50, self.carry_mail: 36, self.wait: 4, self.report: 1.5}
        work[self.ask] = self.random.choice([0.5, 2, 4])
        work |= {self.drive: 2, self.move: 3, self.release: 0.7, self.mend: 3}
        faults = [self.lose, self.repeat, self.crash, self.pause, self.cut_off, self.break_verb]
        faults += [self.restart, self.crash_agent, self.reboot, self.fence, self.late_report]
        work |= dict.fromkeys(self.random.sample(faults, self.random.randint(2, 6)), 1.2)
        self._acts, self._weights = list(work), list(work.values())
        self.late = []

    def chance(self, probability):
        return self.raging and self.random.random() < probability

    def after_write(self, writer):
        self.promises.check(writer)

    def tick(self):
        while len(self.workers) < 2:
            self.add_worker(sweep_every=1.5)
        (act,) = self.random.choices(self._acts, self._weights)
        if act() is not False:
            self.seen[act.__name__] += 1

    # Work

    def turn(self):
        busy = [w for w in self.workers if not w.paused and w.runner.loop.idle_seconds() == 0]
        return bool(busy) and self.random.choice(busy).turn()

    def carry_mail(self):
        return bool(self.mail) and self.deliver(self.random.choice(self.mail))

    def deliver(self, letter):
        with self._as_agent(letter.host):
            super().deliver(letter)

    def wait(self):
        self.ms += self.random.choice([10, 10, 100, 300, 1000, 2500])
        self.promises.check()

    def report(self):
        for host in CAPACITY:
            if host not in self.off and self.random.random() < 0.7:
                with self._as_agent(host):
                    self.agents[host].report()
        if self.archives:
            archive.archive_some(self.ledger, self.timing)

    def ask(self):
        pick = self.random.choice
        repeats = [request for request, _ in self.calls if request.key]
        if repeats and self.chance(0.2) and not self.archives:
            request = pick(repeats)
        else:
            raw = vcpu(pick([1, 1, 2]), key=f"k{len(self.calls)}", ttl=pick([2, 5, 12]))
            raw |= pick([{}, {}, {}, {"count": 2}, {"count": 3, "min_count": 2}, {"queue_for": 4}])
            request = parse_request(raw | pick([{}, {}, *({"group": each} for each in GROUPS)]))
        goal = pick(["committed", "committed", "reserved"])
        accept = lambda bookings: bookings.accept([("request", request)], [ids.new()], goal)  # noqa: E731
        self.calls.append((request, self._begin(accept)))

    def drive(self):
        open_ids = self._ids("reservations WHERE due_at IS NOT NULL")
        if not open_ids:
            return False
        id = self.random.choice(open_ids)
        acts = [
            lambda bookings: bookings.raise_goal(id, "committed"),
            lambda bookings: bookings.raise_goal(id, "committed"),
            lambda bookings: bookings.raise_goal(id, "confirmed"),
            lambda bookings: bookings.cancel(id),
            lambda bookings: bookings.extend(id, 3),
            lambda bookings: bookings.retry(id, 0),
        ]
        for act in self.random.sample(acts, self.random.choice([1, 2])):
            self._begin(act)

    def move(self):
        started = self._ids("instances WHERE state IN ('running', 'starting')")
        if not started:
            return False
        id, kind = self.random.choice(started), self.random.random()
        if kind < 0.3:
            size = {"VCPU": self.random.randint(1, 3)}
            return self._begin(lambda bookings: bookings.moves.resize(id, size, ids.new()))
        leaving = [self.random.choice([*(sorted(self.fenced) or CAPACITY)])]
        leaving = leaving if kind > 0.7 else []
        movers = self.ledger.read(lambda r: queries.residents(r, leaving)) if leaving else [id]
        goal = self.random.choice(["committed"] * 4 + ["reserved"])
        return self._begin(lambda b: b.moves.begin(movers, Request(), goal, ids.new(), leaving))

    def release(self):
        made = self._ids("instances WHERE state NOT IN ('held', 'released')")
        id = made and self.random.choice(made)
        return bool(id) and self._begin(lambda bookings: bookings.release(id, 0))

    def mend(self):
        for worker in self.workers:
            if self.random.random() < 0.4:
                worker.paused = worker.cut_off = False
        if self.random.random() < 0.3:
            self.hypervisor.broken.clear()
        if self.late and self.chance(0.5):
            self.mail.append(self.late.pop(self.random.randrange(len(self.late))))
        host = self.random.choice([*CAPACITY])
        if host in self.fenced and self.chance(0.4):
            self._set_fenced(host, False)
        if host in self.off and self.chance(0.5):
            self._restart(host)

    # Faults

    def lose(self):
        """Some of what is lost turns up much later."""
        if not self.mail:
            return False
        letter = self.mail.pop(self.random.randrange(len(self.mail)))
        if self.chance(0.6):
            self.late.append(letter)

    def repeat(self):
        return bool(self.mail) and self.late.append(
            dataclasses.replace(self.random.choice(self.mail))
        )

    def crash(self):
        def die(_):
            if self.chance(0.4):
                raise Crash

        setattr(
            self.random.choice(self.workers),
            self.random.choice(["before_write", "after_write"]),
            die,
        )

    def pause(self):
        self.random.choice(self.workers).paused = True

    def cut_off(self):
        self.random.choice(self.workers).cut_off = True

    def break_verb(self):
        verb = self.random.choice(["prepare", "prepare", "start", "stop", "drop"])
        self.start_was_broken |= verb == "start"
        self.hypervisor.broken.add((self.random.choice([*CAPACITY]), verb))

    def restart(self):
        self._restart(self.random.choice([*CAPACITY]))

    def crash_agent(self):
        """Between the journal's write and the hypervisor's."""

        def die(order):
            self.hypervisor.before_acting = None
            raise AgentCrash

        self.hypervisor.before_acting = die

    def reboot(self):
        host = self.random.choice([*CAPACITY])
        self.power_off(host)
        self._restart(host)

    def fence(self):
        host = self.random.choice([*CAPACITY])
        if self.fenced:
            return False
        self.power_off(host)
        self._set_fenced(host, True)

    def late_report(self):
        self.random.choice(self.upstream.sent)()

    # The whole run

    def rage(self):
        self.add_worker(sweep_every=1.5)
        self.at_once([vcpu(group=self.random.choice([None, None, *GROUPS])), vcpu()])
        self.raging = True
        for _ in range(TICKS):
            self.tick()
        self.raging = False

    def calm(self):
        """Faults stop. No operator mends anything, beyond lifting the fences."""
        self.hypervisor.broken.clear()
        self.hypervisor.before_acting = None
        for worker in self.workers:
            worker.paused = worker.cut_off = False
            worker.before_write = worker.after_write = None
        if not self.workers:
            self.add_worker(sweep_every=1.5)
        for host in sorted(self.fenced):
            self._set_fenced(host, False)
        for host in sorted(self.off):
            self._restart(host)
        self.mail += self.late
        self._report_at = self.ms
        unsettled = ("reservations WHERE due_at", "claims WHERE due_at", "instances WHERE move")
        for _ in range(40):
            self.run(3)
            if not any(self._ids(f"{each} IS NOT NULL") for each in unsettled):
                with contextlib.suppress(AssertionError):
                    if self.settled():
                        break
        else:
            try:
                self.settled()
            except AssertionError as error:
                raise Broken(f"6: it did not settle: {error}") from error
        self._nothing_lost()

    def _nothing_lost(self):
        by_key = {}
        for request, future in self.calls:
            if future.done() and not future.exception():
                (id,) = future.result()
                require(by_key.setdefault(request.key, id) == id, "4: a key was doubled")
                require(self._ids(f"reservations WHERE id = '{id}'") or self.archives, "4: lost")
        failed = self._ids("instances WHERE state = 'failed'")
        require(self.start_was_broken or not failed, "an instance was lost")
        kept = self._ids(f"claims WHERE instance_id IN ({', '.join(map(repr, failed))})", "disk")
        needed = self._ids("claims WHERE state = 'running'", "disk")
        require(self.hypervisor.disks() <= {*kept, *needed}, "a disk was leaked")
        require(not self._ids("claims WHERE unheard"), "6: a host never heard of a drop")
        for kind, state, count in self.store.sql.execute(
            "SELECT kind, state, count(*) FROM reservations GROUP BY 1, 2"
        ):
            self.seen[f"{kind} {state}"] += count

    def _begin(self, work):
        def expecting_errors(bookings):
            try:
                return work(bookings)
            except (BadInput, NotFound, Refused, Unavailable):
                raise
            except Exception:
                logging.getLogger("reserver").exception("a call failed")
                raise

        return self.random.choice(self.workers).begin(expecting_errors)

    def _ids(self, where, column="id"):
        return [id for (id,) in self.store.sql.execute(f"SELECT {column} FROM {where} ORDER BY 1")]

    def _restart(self, host):
        with self._as_agent(host):
            self.off.add(host)
            self.restart_agent(host, lose_journal=self.chance(0.3))

    def restart_agent(self, host, lose_journal=False):
        try:
            super().restart_agent(host, lose_journal)
        except Unavailable:
            self.off.add(host)  # it serves nothing until it has registered

    def _set_fenced(self, host, fenced):
        self.ledger.decide(lambda reader: inventory.set_fenced(reader, host, fenced))
        (self.fenced.add if fenced else self.fenced.discard)(host)

    @contextlib.contextmanager
    def _as_agent(self, host):
        try:
            yield
        except Unavailable:
            pass
        except AgentCrash:
            self.off.add(host)
        self.promises.check()


class _Complaints(logging.Handler):
    """A fault that the product only logs must still fail the run."""

    def __init__(self):
        super().__init__(logging.WARNING)
        self.errors = []

    def emit(self, record):
        if (record.exc_info and record.exc_info[1]) or record.levelno >= logging.ERROR:
            self.errors.append(self.format(record))


def simulate(seed):
    """Run one seed, and give a count of what happened in it."""
    complaints, log = _Complaints(), logging.getLogger("reserver")
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(ids, "urandom", random.Random(seed).randbytes))
        stack.enter_context(mock.patch.object(ids, "serial", type(ids.serial)()))
        stack.enter_context(mock.patch("reserver.worker.runner.Engines", _engines))
        stack.enter_context(mock.patch.multiple(log, handlers=[complaints], propagate=False))
        try:
            storm = stack.enter_context(Storm(seed))
            storm.rage()
            storm.calm()
            require(not complaints.errors, "\n".join(complaints.errors[:1]))
        except (Broken, AssertionError) as error:
            replay = f"python -m tests.faults.simulation {seed}"
            raise AssertionError(f"seed {seed}: {error}\nto replay it: {replay}") from error
        return storm.seen


if __name__ == "__main__":
    first, count, failures = int(sys.argv[1]), int((sys.argv[2:] or [1])[0]), 0
    gc.set_threshold(50_000, 20, 20)
    total = collections.Counter()
    for number in range(first, first + count):
        try:
            total += simulate(number)
        except AssertionError as failure:
            if count == 1:
                raise
            failures += 1
            print(failure, flush=True)
    print(f"{count - failures} seeds held and {failures} failed: {dict(sorted(total.items()))}")
    sys.exit(bool(failures))
