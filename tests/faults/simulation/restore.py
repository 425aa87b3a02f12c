"""A storm in the middle of which the ledger is put back to an earlier moment."""

import contextlib

from reserver.errors import Refused
from tests.faults.simulation.broken import Broken, require
from tests.faults.simulation.promises import check_hosts, rows
from tests.faults.simulation.storm import HOSTS, TICKS, Storm


class RestoredStorm(Storm):
    """Afterwards callers only boot, and no fault stops a guest: so whatever ran must run on,
    unless it is pre-emptible or has an end.
    """

    _restored, _ran, _old_orders = False, frozenset(), frozenset()

    def rage(self):
        self.archives = False
        self.populate()
        self.rage_for(self.random.randrange(TICKS // 2))
        backup = self.back_up()
        # Long enough that guests are often booted which the backup does not have.
        self.rage_for(self.random.randrange(TICKS // 4, TICKS // 2))
        if self.random.random() < 0.5:
            self.end_faults()
            self.run(self.random.choice([1, 20]))
        if self.random.random() < 0.5:
            self._restore(backup)
        else:
            self._restore_blind(backup)
        self.rage_for(TICKS // 2)
        self.seen["restore"] += 1

    def after_write(self, writer):
        if not self._restored:
            super().after_write(writer)
            return
        check_hosts(self.hypervisor.rows(), self.capacity, may_boot_again=True)
        in_use = self._running_disks() - self._erased
        require(in_use <= self.hypervisor.disks(), "a running guest's disk was erased")

    def calm(self):
        self.end_faults()
        self.run(60)
        require(self._ran <= self._running_disks(), "a guest that ran at the restore is gone")
        claims = rows(self.store.sql, "SELECT id, instance_id, state FROM claims")
        findings = self.admin.audit().findings
        self._no_false_finding(findings, ["unknown-guest", "disputed"])
        for _, id, instance, state, *_ in self.hypervisor.rows():
            agreed = id in claims and claims[id].state in (state, "running")
            # A gang does not repeat its offers while one of its members is disputed.
            agreed |= id in claims and (claims[id].state, state) == ("offered", "prepared")
            listed = any(instance in each.subject + each.detail for each in findings)
            require(agreed or listed, "audit leaves out a guest that the ledger has otherwise")
        self._follow_the_advice()

    def _follow_the_advice(self):
        """An operator does as `show` says, and then nothing may be left waiting."""
        for host in HOSTS:
            self.admin.host_unfence(host)
        for _ in range(8):
            self.run(45)
            waiting = self.admin.list(unsettled=True)
            unknown = [f for f in self.admin.audit().findings if f.kind == "unknown-guest"]
            running = [each for each in unknown if "a running guest" in each.detail]
            if not (waiting or running):
                return
            for each in running:
                self._adopt(each.help.split()[-1])
            for each in (each for each in waiting if each.waiting.stuck):
                _, verb, *id = (each.waiting.help or "- wait").split()
                self.seen[f"advice {verb}"] += 1
                error = each.waiting.last_error or ""
                if "'s disk" in error:  # a release had erased it
                    for instance in each.instances:
                        self.client.instance_release(instance.id, wait=False)
                elif "the agent on" in error:  # a newer guest has its room
                    for instance in each.instances:
                        self._move_or_release(instance.id)
                elif verb in ("commit", "retry"):
                    getattr(self.client, verb)(*id, wait=False)
                elif verb == "cancel":
                    self.client.cancel(*id, wait=False)
                elif verb == "instance" and id[0] == "adopt":
                    self._adopt(id[1])
                elif verb == "instance":
                    self.client.instance_release(id[1], wait=False)
        raise Broken(f"6: the advice did not settle {[*waiting, *running][0]}")

    def _adopt(self, guest):
        """It leaves running whatever runs, though that may then have to yield its room."""
        ran = self._running_disks()
        with contextlib.suppress(Refused):
            adopted = self.client.instance_adopt(guest)
            self.seen["adopted"] += 1
            self.run(5)
            own = {row[4] for row in self.hypervisor.rows() if row[2] == adopted.id}
            evicted = self._ids("instances WHERE reason LIKE '%evicted%'")
            if not (adopted.id in evicted and adopted.id in self.promises.time.may_end):
                runs = not ran & own or own & self._running_disks()
                require(runs, "an adoption stopped its guest")

    def _move_or_release(self, instance_id):
        if self.client.instance_move(instance_id).failed:
            self.client.instance_release(instance_id, wait=False)

    def _restore(self, backup):
        # A release erases the disk at a live move's source, just before the guest is removed.
        self._erased = self._running_disks() - self.hypervisor.disks()
        self._restored, self.calls = True, []
        self.fenced.clear()
        self.hypervisor.broken.clear()
        self.restore(backup)
        ending = (row[4] for row in self.hypervisor.rows() if row[2] in self.promises.time.may_end)
        self._ran = self._running_disks().difference(ending)
        self._old_orders = set(map(id, self.sent))
        harmful = (self.drive, self.move, self.release, self.audit)
        harmful += (self.extend_instance, self.cancel_booking, self.plan_maintenance)
        harmful += (self.break_verb, self.reboot, self.fence, self.edit_host, self.rename_host)
        self._weights = [
            w * (a not in harmful) for a, w in zip(self._acts, self._weights, strict=True)
        ]
        self.promises.racks_changed = True

    def _restore_blind(self, backup):
        """A dead host is evacuated to one whose agent then stops. The operator hurries."""
        self.end_faults()
        dead, unheard = self.random.sample(HOSTS, 2)
        for each in self.admin.list(unsettled=True):
            self.client.commit(each.id, wait=False)
        self.run(5)
        self.power_off(dead)
        self.client.host_fence(dead)
        self.client.evacuate(dead, wait=False)
        self.run(10)
        self.off.add(unheard)
        self._restore(backup)
        self.run(self.random.choice([0, 15]))
        self.client.host_fence(dead)
        self._push_on()
        self._restart(dead)
        self.admin.host_unfence(dead)
        self._push_on()
        self.seen["blind restore"] += 1

    def _push_on(self):
        self.run(self.random.choice([0, 15]))
        for each in self.admin.list(unsettled=True):
            for verb in (self.client.commit, self.client.retry):
                with contextlib.suppress(Refused):
                    verb(each.id, wait=False)
        self.run(5)

    def _running_disks(self):
        return {disk for _, _, _, state, disk, _ in self.hypervisor.rows() if state == "running"}

    def deliver(self, letter):
        # What the lost ledger had ordered may still arrive, and is rightly obeyed.
        for order in letter.orders if self._restored and letter.answers is None else ():
            if id(order) in self._old_orders and order.state in ("stopped", "dropped"):
                self._ran -= {order.disk}
        super().deliver(letter)
