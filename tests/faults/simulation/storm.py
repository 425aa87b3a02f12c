"""A seeded storm of faults on the real worker, ledger, cleanup and agent code."""

import collections
import contextlib
import dataclasses
import functools
import logging
import random
from unittest import mock

from reserver.errors import BadInput, NotFound, Refused, Unavailable
from reserver.model import ids
from reserver.model.specs.request import Request, parse_request
from reserver.worker.hosts import inventory, rename
from reserver.worker.housekeeping import archive
from reserver.worker.operations.admission import NewRequest
from reserver.worker.operations.planned_moves import Call
from reserver.worker.planning import rebalance
from reserver.worker.planning.movable import Movable
from reserver.worker.planning.plans import Ask
from reserver.worker.planning.private_batch import private_batch
from reserver.worker.queries import lookup
from tests.faults.simulation.broken import Broken, require
from tests.faults.simulation.promises import Promises
from tests.faults.simulation.time_promises import GRACE_MS, STARVE_MS
from tests.faults.simulation.timed_work import TimedWork
from tests.world import Crash, World, vcpu

SETTINGS = {"ttl": 12, "confirm_timeout": 4, "lease": 2, "report_interval": 6}
SETTINGS |= {"service_down_time": 15, "live_timeout": 5, "archive_after": 5, "per_host": 1}
SETTINGS |= {"grace": GRACE_MS / 1000, "starve_after": STARVE_MS / 1000, "maintenance_lead": 3}
RACKS = {"a": "r1", "b": "r1", "c": "r2"}
HOSTS = list(RACKS)
# The VCPU of each provider.
FLEETS = [{"a": 4, "b": 4, "c": 3}, {"a/n0": 3, "a/n1": 2, "b/n0": 2, "b/n1": 2, "c": 3}]
GROUPS = [{"name": "apart", "policy": "anti-affinity"}, {"name": "together", "policy": "affinity"}]
TICKS = 220
OVERFULL = ["over-ceiling", "overbooked"]  # what audit finds where room was taken unguarded


class AgentCrash(BaseException):
    pass


class Post:
    """Between agents and the ledger: calls are lost, repeated late, and answered late."""

    def __init__(self, storm, real):
        self._storm, self._real, self.sent = storm, real, []

    def register(self, agent, reports):
        with self._storm.undisturbed():  # the agent holds its lock
            return self._carry(self._real.register, agent, reports)

    def report(self, agent, reports):
        asked = self._storm.agents[agent]
        replies = self._carry(self._real.report, agent, reports)
        if self._storm.chance(0.2):
            self._storm.meanwhile()
        if self._storm.agents[agent] is not asked or agent in self._storm.off:
            raise Unavailable("the agent that asked is gone")
        return replies

    def _carry(self, call, agent, reports):
        self.sent.append(functools.partial(call, agent, reports))
        if self._storm.chance(0.1):
            raise Unavailable("the call was lost")
        replies = call(agent, reports)
        if self._storm.chance(0.1):
            raise Unavailable("the reply was lost")
        return replies


class Storm(TimedWork, World):
    promises_kind = Promises
    adopted_disks = frozenset()  # They outlast their instances, even archived ones.
    live_share = 0.2  # of the moves

    def __init__(self, seed):
        self.random, self.raging = random.Random(seed), False
        pick = self.random.choice
        self.capacity, self.racks = pick(FLEETS), dict(RACKS)
        self.groups = [each | {"domain": pick(["host", "host", "rack"])} for each in GROUPS]
        self.is_timed = self.random.random() < 0.6
        self.books_room = self.is_timed and self.random.random() < 0.7
        # A quota counts pre-emptible work too, so under a tight one little is ever evicted.
        self.quota = pick([10, 20, 20]) if self.is_timed else 10
        driver = pick(["consistent"] * 7 + ["optimistic"])
        self.promises = self.promises_kind(self, self.capacity, driver == "optimistic")
        self.seen, self.calls, self.fenced = collections.Counter(), [], set()
        self._nested, self._stalled, self._stalls = False, None, 0
        self.start_was_broken = False
        chosen = {"strategy": pick(["spread", "pack"]), "scheduler_driver": driver}
        super().__init__(workers=0, **chosen, **SETTINGS)
        self.upstream = Post(self, self.upstream)
        self.add_hosts(list(map(self._entry, HOSTS)))
        project = pick(["default", None])
        self.admin.quota_set(project, {"VCPU": self.quota}, default=project is None)
        self.archives = self.random.random() < 0.25
        # Each seed has a climate of its own: a few kinds of fault, often, bite harder than all.
        work = {self.turn: 50, self.carry_mail: 36, self.wait: 4, self.report: 1.5}
        work[self.ask] = pick([0.5, 2, 4])
        work |= {self.drive: 2, self.move: 3, self.release: 0.7, self.mend: 3, self.audit: 0.7}
        faults = [self.lose, self.repeat, self.crash, self.pause, self.cut_off, self.break_verb]
        faults += [self.restart, self.crash_agent, self.reboot, self.fence, self.late_report]
        faults += [self.stall, self.lose_receipt, self.edit_host]
        work |= dict.fromkeys(self.random.sample(faults, self.random.randint(2, 7)), 1.2)
        self._acts, self._weights = list(work), list(work.values())
        for act, weight in self.timed_acts().items() if self.is_timed else ():
            self._acts.append(act)
            self._weights.append(weight)
        self.late = []

    def chance(self, probability):
        return self.raging and self.random.random() < probability

    @contextlib.contextmanager
    def undisturbed(self):
        was, self._nested = self._nested, True
        try:
            yield
        finally:
            self._nested = was

    def meanwhile(self):
        """Let everyone else go on for a while."""
        if not self._nested:
            with self.undisturbed():
                for _ in range(12):
                    self.tick()

    def before_write(self, worker):
        if self._stalls and not self._nested and self.chance(0.5):
            self._stalls, self._stalled = self._stalls - 1, worker
            self.wait()
            self.meanwhile()
            self._stalled = None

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
        awake = (w for w in self.workers if not w.paused and w is not self._stalled)
        busy = [each for each in awake if each.runner.loop.idle_seconds() == 0]
        return bool(busy) and self.random.choice(busy).turn()

    def carry_mail(self):
        return bool(self.mail) and self.deliver(self.random.choice(self.mail))

    def deliver(self, letter):
        with self._as_agent(letter.host):
            super().deliver(letter)

    def wait(self):
        self.ms += self.random.choice([10, 10, 100, 300, 1000, 2500])
        self.after_write(None)

    def report(self):
        for host in HOSTS:
            if host not in self.off and self.random.random() < 0.7:
                with self._as_agent(host):
                    self.agents[host].report()
        if self.archives:
            archive.archive_some(self.ledger, self.timeouts)

    def ask(self):
        pick = self.random.choice
        repeats = [request for request, _ in self.calls if request.key]
        if repeats and self.chance(0.2) and not self.archives:
            request = pick(repeats)
        else:
            raw = self.request(pick([1, 1, 2]), key=f"k{len(self.calls)}", ttl=pick([2, 5, 12]))
            raw |= pick([{}, {}, {}, {"count": 2}, {"count": 3, "min_count": 2}, {"queue_for": 4}])
            raw |= self.timed_fields() if self.is_timed else {}
            request = parse_request(
                raw | pick([{}, {}, *({"group": each} for each in self.groups)])
            )
        self._ask_for(request)

    def _ask_for(self, request):
        goal = self.random.choice(["committed", "committed", "reserved"])
        new = [NewRequest(request, id=ids.new())]
        self.calls.append((request, self._begin(lambda ops: ops.reservations.accept(new, goal))))

    def request(self, cpus=1, **fields):
        return vcpu(cpus, **fields)

    def drive(self):
        open_ids = self._ids("reservations WHERE due_at IS NOT NULL")
        if not open_ids:
            return False
        id, ttl = self.random.choice(open_ids), self.random.choice([3, 3, 10])
        acts = [
            lambda ops: ops.reservations.raise_goal(id, "committed"),
            lambda ops: ops.reservations.raise_goal(id, "committed"),
            lambda ops: ops.reservations.raise_goal(id, "confirmed"),
            lambda ops: ops.reservations.cancel(id),
            lambda ops: ops.reservations.extend(id, ttl),
            lambda ops: ops.reservations.retry(id, 0),
        ]
        for act in self.random.sample(acts, self.random.choice([1, 2])):
            self._begin(act)

    def move(self):
        started = self._ids("instances WHERE state IN ('running', 'starting', 'stopped', 'paused')")
        if not started:
            return False
        id, kind = self.random.choice(started), self.random.random()
        if kind < 0.3:
            size = {"VCPU": self.random.randint(1, 3)}
            return self._begin(
                lambda ops: ops.moves.resize(id, size, Call("resize", "committed", ids.new()))
            )
        leaving = [self.random.choice(sorted(self.fenced) or HOSTS)]
        leaving = leaving if kind > 0.7 else []
        movers = self.ledger.read(lambda r: lookup.residents(r, leaving)) if leaving else [id]
        goal = self.random.choice(["committed"] * 4 + ["reserved"])
        if not leaving and kind > 0.6:  # They may need each other's room.
            movers = self.random.sample(started, min(3, len(started)))
        live = self.random.random() < self.live_share
        ask = Ask(Request(), leaving, shuffle=self.random.random() < 0.5)
        call = Call("live-move" if live else "move", goal, ids.new())
        if kind < 0.36:
            return self._rebalance(call, Movable(self.ledger, self.timeouts, live))
        return self._begin(lambda ops: ops.moves.begin(movers, ask, call))

    def _rebalance(self, call, movable):
        new_batch = functools.partial(private_batch, self.ledger, self.timeouts, self.settings)
        planner = self.random.choice([rebalance.to_consolidate, rebalance.to_spread])
        plan = planner(new_batch, movable, 3)
        self.seen["rebalanced"] += len(plan.jobs)
        return self._begin(lambda ops: ops.moves.carry_out(plan, movable.units, Request(), call))

    def release(self):
        made = self._ids("instances WHERE state NOT IN ('held', 'released')")
        if not made:
            return False
        self.promises.time.released.add(id := self.random.choice(made))
        return self._begin(lambda ops: ops.instances.release([id], 0))

    def audit(self):
        self._no_false_finding(self.admin.audit(fix=True).findings, ["guest-differs"])

    def mend(self):
        for worker in self.workers:
            if self.random.random() < 0.4:
                worker.paused = worker.cut_off = False
        if self.random.random() < 0.3:
            self.hypervisor.broken.clear()
        if self.late and self.chance(0.5):
            self.mail.append(self.late.pop(self.random.randrange(len(self.late))))
        host = self.random.choice(HOSTS)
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
        verb = self.random.choice(
            ["prepare", "prepare", "start", "stop", "drop", "migrate", "locate"]
        )
        self.start_was_broken |= verb == "start"
        self.hypervisor.broken.add((self.random.choice(HOSTS), verb))

    def restart(self):
        self._restart(self.random.choice(HOSTS))

    def crash_agent(self):
        """Between the journal's write and the hypervisor's."""

        def die(order):
            self.hypervisor.before_acting = None
            raise AgentCrash

        self.hypervisor.before_acting = die

    def reboot(self):
        host = self.random.choice(HOSTS)
        self.power_off(host)
        self._restart(host)

    def fence(self):
        host = self.random.choice(HOSTS)
        if self.fenced:
            return False
        self.power_off(host)
        self._set_fenced(host, True)

    def late_report(self):
        with self.undisturbed():
            self.random.choice(self.upstream.sent)()

    def stall(self):
        """A few writers stop between deciding and writing, while the others go on."""
        self._stalls = 3

    def lose_receipt(self):
        """A write is stored, but its worker does not learn so."""

        def fail(_):
            worker.after_write = None
            raise Unavailable("the connection was cut")

        worker = self.random.choice(self.workers)
        if self.chance(0.5):
            worker.writes_twice = True
        else:
            worker.after_write = fail

    def edit_host(self):
        host = self.random.choice(HOSTS)
        if self.chance(0.5):
            self.promises.racks_changed = True
            self.racks[host] = self.random.choice(["r1", "r2", "r3"])
            self.admin.fleet_import({"hosts": [self._entry(host)]})
        else:
            self.random.choice([self.admin.host_enable, self.admin.host_disable])(host)

    def rename_host(self):
        """There and back, since the checks know the hosts by name. Audit looks in between."""
        if self._nested or (host := self.random.choice(HOSTS)) in self.off:
            return False
        with self.undisturbed(), mock.patch.object(self, "after_write"):
            self.ledger.decide(rename.rename, host, "renamed")
            left = self._ids(f"intervals WHERE scope = 'host:{host}'")
            require(not left, "an interval was left under a host's former name")
            self._no_false_finding(self.admin.audit().findings, ["guest-differs"])
            self.ledger.decide(rename.rename, "renamed", host)
        self.after_write("admin")
        # An agent that lost its journal just now would rightly be refused.
        with mock.patch.object(self, "raging", False):
            return self._restart(host)

    # The whole run

    def rage(self):
        self.populate()
        self.rage_for(TICKS)

    def populate(self):
        self.add_worker(sweep_every=1.5)
        group = self.random.choice([None, None, *self.groups])
        self.at_once([self.request(group=group), self.request()])
        if self.is_timed:
            self.crowd()

    def rage_for(self, ticks):
        self.raging, self.promises.time.patience_ms = True, 0
        for _ in range(ticks):
            self.tick()
        self.raging = False

    def calm(self):
        self.end_faults()
        self.promises.time.patience_ms = 13_000  # A slow look at the queue puts off the next.
        self.await_rest()
        self._nothing_lost()
        self.use_bookings()

    def end_faults(self):
        """No operator mends anything, beyond lifting the fences."""
        self.hypervisor.broken.clear()
        self.hypervisor.before_acting = None
        for worker in self.workers:
            worker.paused = worker.cut_off = worker.writes_twice = False
            worker.before_write = worker.after_write = None
        if not self.workers:
            self.add_worker(sweep_every=1.5)
        for host in sorted(self.fenced):
            self._set_fenced(host, False)
        for host in sorted(self.off):
            self._restart(host)
        self.mail += self.late
        self._report_at = self.ms

    def await_rest(self):
        unsettled = ("reservations WHERE due_at", "claims WHERE due_at", "instances WHERE move")
        unsettled += ("instances WHERE state != 'evicted' AND eviction",)
        for number in range(40):
            self.run(3 + number)  # a guest that keeps crashing waits for minutes
            if not any(self._ids(f"{each} IS NOT NULL") for each in unsettled):
                with contextlib.suppress(AssertionError):
                    if self.settled():
                        break
        else:
            try:
                self.settled()
            except AssertionError as error:
                raise Broken(f"6: it did not settle: {error}") from error

    def findings(self):
        return [each for each in super().findings() if each.kind not in self._excused()]

    def _excused(self):
        return ["group-policy"] * self.promises.racks_changed + ["degraded"] * self.books_room

    def _no_false_finding(self, findings, may_be_true):
        may_be_true += self._excused()
        may_be_true += OVERFULL * (self.settings.scheduler_driver == "optimistic")
        may_be_true += ["maintenance-stuck"] * bool(self._ids("maintenance"))
        may_be_true += ["unknown-guest"] * self.archives  # from a report as old as the archive
        false = [each for each in findings if each.kind not in may_be_true]
        require(not false, f"audit is wrong: {false}")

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
        needed = self._ids("claims WHERE state = 'running' OR keep", "disk")
        evicted = "SELECT id FROM instances WHERE state = 'evicted'"
        needed += self._ids(f"claims WHERE started AND instance_id IN ({evicted})", "disk")
        needed += self.adopted_disks
        require(self.hypervisor.disks() <= {*kept, *needed}, "a disk was leaked")
        require(not self._ids("claims WHERE unheard"), "6: a host never heard of a drop")
        for kind, state, count in self.store.sql.execute(
            "SELECT kind, state, count(*) FROM reservations GROUP BY 1, 2"
        ):
            self.seen[f"{kind} {state}"] += count

    def _entry(self, host):
        nodes = [
            {"name": path.removeprefix(f"{host}/"), "inventory": {"VCPU": size}}
            for path, size in self.capacity.items()
            if path.partition("/")[0] == host
        ]
        tree = nodes[0] if host in self.capacity else {"children": nodes}
        return tree | {"name": host, "rack": self.racks[host]}

    def _begin(self, work):
        def expecting_errors(ops):
            try:
                return work(ops)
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
        self.after_write(None)
