"""A storm in which guests are switched, crash, migrate slowly and are adopted."""

import contextlib

from reserver.errors import NotFound, Refused
from reserver.model import ids
from reserver.model.messages.guests import MIGRATION
from reserver.model.specs.request import Request
from reserver.worker.guests import adoption, switching
from reserver.worker.operations.planned_moves import Call
from reserver.worker.planning.plans import Ask
from tests.faults.simulation.broken import require
from tests.faults.simulation.promises import rows
from tests.faults.simulation.restore import RestoredStorm
from tests.faults.simulation.storm import HOSTS, OVERFULL, TICKS, Storm


class GuestStorm(Storm):
    live_share = 0.6

    def __init__(self, seed):
        self._left = {}  # the instances that must stay off or paused, each with its guest's host
        self._ever_left, self._uuids, self.adopted_disks = set(), {}, set()
        self._told_to_run = set()  # until their hosts answer that order, or one that replaced it
        self._outdated, self._was_fenced = set(), False
        super().__init__(seed)
        self.hypervisor.slow = True
        self.hypervisor.watchers.append(self._before_verb)
        acts = {self.switch: 2, self.as_owner: 2, self.crash_guest: 0.6, self.restart_daemon: 1}
        acts |= {self.end_job: self.random.choice([2, 8]), self.move: 2, self.report: 1.5}
        if self.random.random() < 0.5:
            acts |= {self.foreign_guest: 0.8, self.adopt: 2}
        self._acts += acts
        self._weights += acts.values()

    def rage(self):
        """Few moves get as far as a migration in a storm, so each round begins with some."""
        self.populate()
        for _ in range(3):
            with self.undisturbed():
                self._begin_migrations()
            self.rage_for(TICKS // 2)

    def _begin_migrations(self):
        if self.foreign_guest in self._acts:
            self.foreign_guest()
        self.hypervisor.before_acting = None
        self.add_worker(sweep_every=1.5)
        for id in self._ids("instances WHERE state = 'running' AND move IS NULL")[:2]:
            how = [id], Ask(Request(), []), Call("live-move", "committed", ids.new())
            self.workers[-1].begin(lambda ops, how=how: ops.moves.begin(*how))
        self.run(0.3)

    # What people do

    def switch(self):
        live = self._ids("instances WHERE state NOT IN ('held', 'failed', 'released')")
        if not live:
            return False
        id, decision = self.random.choice(live), self.random.choice(["start", "stop", "reboot"])
        with contextlib.suppress(Refused), self.undisturbed():
            self.ledger.decide(switching.switch, [id], decision, "someone")
            self._left.pop(id, None)
            self._ever_left |= {id} if decision == "stop" else set()
            self._told_to_run |= set() if decision == "stop" else {id}

    def as_owner(self):
        """Power a guest off or pause it, from inside or with virsh; or undo that."""
        claims = self._claims()
        guests = [
            (h, g) for h, g in self._guests() if g.claim in claims and claims[g.claim].started
        ]
        if not guests or self._nested:
            return False
        host, guest = self.random.choice(guests)
        claim, id = claims[guest.claim], guest.instance
        if guest.state == "running":
            state, cause = self.random.choice([("stopped", "shutdown"), ("prepared", "paused")])
            self.hypervisor.set_state(host, guest.claim, state, cause)
            self._ever_left.add(id)
            # It is in vain if a start is on its way, or the agent has pressed the power button.
            asked = host in self.off or self.journals[host].power(guest.claim).asked
            own = (each.purpose for each in claims.values() if each.instance_id == id)
            asked = asked or id in self._told_to_run
            if not asked and not {"start", "reboot"}.intersection(own):
                self._left[id] = host
        elif guest.details.on_purpose and claim.state == "running" and host not in self.fenced:
            self.hypervisor.set_state(host, guest.claim, "running")
            self._left.pop(id, None)
        self._watch(host)

    def foreign_guest(self):
        host = self.random.choice(HOSTS)
        if (there := self.hypervisor.foreign(host)) and self.chance(0.3):
            uuid = there[0].details.uuid
            if not self._ids(f"claims WHERE instance_id = '{uuid}' AND NOT imported"):
                self.hypervisor.remove_foreign(uuid)
        elif not there:
            self.hypervisor.add_foreign(host, "foreign", {"VCPU": 1})
            # A report that is out of date may have it counted once more, after it has moved.
            self.promises.excess[host] += 2

    def adopt(self):
        found = self._ids("instances WHERE project = '(foreign)' AND state = 'running'")
        there = {each.details.uuid for host in HOSTS for each in self.hypervisor.foreign(host)}
        if not (found := [each for each in found if each in there]):
            return False
        candidate = adoption.Candidate(self.random.choice(found))
        with contextlib.suppress(Refused), self.undisturbed():
            self.ledger.decide(adoption.adopt, {candidate: None}, "adopted", "someone")

    # Faults

    def crash_guest(self):
        if not (running := [(h, g) for h, g in self._guests() if g.state == "running"]):
            return False
        host, guest = self.random.choice(running)
        self.hypervisor.set_state(host, guest.claim, "stopped", "crashed")
        return self._watch(host)

    def restart_daemon(self):
        self.hypervisor.restart_daemon(self.random.choice(HOSTS))

    def end_job(self):
        if not (jobs := [each for each in self.hypervisor.jobs.values() if not each.ended]):
            return False
        job, how = (
            self.random.choice(jobs),
            self.random.choice(["moved"] * 3 + ["failed", "before", "after"]),
        )
        self._end(job, how)
        self.seen[f"migration {how}"] += 1

    def _end(self, job, how):
        claim = self._claims().get(job.order.target.split()[1])
        self.hypervisor.end_job(job, how if claim and claim.host not in self.fenced else "failed")
        for host, guest in self._guests():
            if guest.instance == job.order.instance and guest.details.is_alive:
                if guest.claim != job.order.claim:
                    self._outdated.add(job.order.claim)
                if guest.instance in self._left:
                    self._left[guest.instance] = host
        self.after_write(None)

    def power_off(self, host):
        for guest in self.hypervisor.guests(host):
            if guest.details.is_paused:  # that is now an accident
                self._left.pop(guest.instance, None)
        super().power_off(host)

    def restart_agent(self, host, lose_journal=False):
        if lose_journal:
            self._excuse_unrecorded(host)
        super().restart_agent(host, lose_journal)

    def _set_fenced(self, host, fenced):
        self._was_fenced = True
        self._excuse_unrecorded(host)
        super()._set_fenced(host, fenced)

    def _excuse_unrecorded(self, host):
        """Only the agent knew, and it cannot tell."""
        asking = "SELECT instance_id FROM claims WHERE due_at IS NOT NULL"
        recorded = self._ids(f"instances WHERE desired_power = 'stopped' AND id NOT IN ({asking})")
        self._left = {id: at for id, at in self._left.items() if at != host or id in recorded}

    # The promises

    def _before_verb(self, verb, order):
        guest = self.hypervisor.details(order.host, order.claim)
        query = "SELECT state, desired_power, move FROM instances WHERE id = ?"
        found = self.store.sql.execute(query, (order.instance,)).fetchone()
        state, desired, move = found or ("released", None, None)
        is_left_behind = (guest.state, guest.cause) == ("prepared", MIGRATION)
        if verb == "start" and guest.state != "running":
            require(order.instance not in self._left, "11: what was done on purpose was undone")
            require(not (is_left_behind and order.claim in self._outdated), "12: old memory runs")
            self._outdated.discard(order.claim)
        elif verb == "stop" and order.purpose == "stop" and desired == "stopped":
            self._left[order.instance] = order.host
        elif verb == "stop" and order.purpose != "reboot" and order.purpose != "stop":
            is_live = '"live":true' in (move or "") and order.purpose == "move"
            require(not (guest.is_alive and is_live), "12: a live move stopped its guest")
            may_have_run = order.claim in self._outdated or self._was_fenced
            needless = is_left_behind and order.purpose == "mend" and not may_have_run
            require(not needless, "12: a guest was restarted that could have gone on")
        elif verb == "drop" and guest.state == "running":
            require(
                state in ("released", "failed", "evicted") or self.start_was_broken,
                "12: a guest was lost",
            )

    def after_write(self, writer):
        super().after_write(writer)
        instances, claims = self.promises.view.instances, self.promises.view.claims
        self._told_to_run &= {each.instance_id for each in claims.values() if each.purpose}
        for each in instances.values():
            if each.state == "evicted":  # Whoever starts it again wants it to run.
                self._left.pop(each.id, None)
        for _, guest in self._guests():
            uuid = guest.details.uuid or guest.instance
            require(self._uuids.setdefault(guest.instance, uuid) == uuid, "10: a UUID changed")
            if guest.instance in instances and instances[guest.instance].project == "adopted":
                self.adopted_disks.add(guest.disk)
        require(self.adopted_disks <= self.hypervisor.disks(), "10: an adopted disk was erased")

    def end_faults(self):
        self.hypervisor.slow = False
        for job in [each for each in self.hypervisor.jobs.values() if not each.ended]:
            self._end(job, "moved")
        super().end_faults()

    def await_rest(self):
        self.run(self.settings.report_interval + 1)
        super().await_rest()
        own = [each for each in self.admin.instance_list() if each.project != "(foreign)"]
        for each in (each for each in own if each.state != "evicted"):
            require(each.state == "running" or each.id in self._ever_left, "11: it was not mended")
            require(each.state != "running" or each.id not in self._left, "11: it is not recorded")
        counted = sorted(each.host for each in self.admin.instance_list(project="(foreign)"))
        there = [host for host in HOSTS for _ in self.hypervisor.foreign(host)]
        require(counted == there, f"foreign guests are on {there}, but counted on {counted}")

    def _excused(self):
        return super()._excused() + OVERFULL * bool(self.promises.excess)

    def _guests(self):
        return [(host, guest) for host in HOSTS for guest in self.hypervisor.guests(host)]

    def _claims(self):
        return rows(
            self.store.sql, "SELECT id, instance_id, host, state, started, purpose FROM claims"
        )

    def _watch(self, host):
        if host not in self.off:
            self.agents[host].watch()
        self.after_write(None)


class RestoredGuestStorm(RestoredStorm):
    """Guests are stopped, started and moved live, both before and after the backup."""

    live_share = 0.6

    def __init__(self, seed):
        super().__init__(seed)
        self._acts.append(self.switch)
        self._weights.append(2)

    def switch(self):
        live = self._ids("instances WHERE state IN ('running', 'stopped')")
        if self._restored or not live:
            return False
        id, decision = self.random.choice(live), self.random.choice(["start", "stop"])
        with contextlib.suppress(Refused, NotFound), self.undisturbed():
            self.ledger.decide(switching.switch, [id], decision, "someone")
