"""Nova's calls to Placement's API, with other calls landing between each one's read and write.

The storm keeps its own account of who holds what. Every answer must be the one that follows from
that account, so a claim that fits may not be refused, and one that does not may not be granted.
"""

import collections
import random

from reserver.ledger.reader import Reader
from reserver.worker.housekeeping import archive
from tests.faults.simulation.broken import require
from tests.placement.inprocess import Cloud, stamp
from tests.world import Worker, World

GROUPS = {"apart": ("anti-affinity", 1), "pairs": ("anti-affinity", 2), "near": ("affinity", 1)}
STEPS = 60


class NovaStorm(World):
    def __init__(self, seed):
        super().__init__(workers=0)
        self.rng, self.seen = random.Random(seed), collections.Counter()
        self.process = Worker(self, "placement", None)
        self.cloud = Cloud(self.process.ledger)
        self.totals = {f"host{n}": self.rng.randint(3, 8) for n in range(self.rng.randint(2, 4))}
        self.held = collections.defaultdict(dict)  # VCPU by consumer and host
        self.groups = {}  # by server
        self.migrations = {}  # by server
        self.busy = set()  # the servers and hosts of the calls that are under way
        self.depth = 0

    def rage(self):
        for host, total in self.totals.items():
            self.cloud.provider(host, VCPU=total)
        for _ in range(self.rng.randint(0, 4)):
            self.boot(stamped=False)
        for group in GROUPS:  # The first stamp brings the older members in.
            self.claim(self.new_server(group), stamped=True)
        self.process.before_write = self.interrupt
        for _ in range(STEPS):
            self.step()
            if self.rng.random() < 0.05 and all(self.held[each] for each in self.migrations):
                self.ms += self.timeouts.archive_ms + 1
                archive.archive_some(self.ledger, self.timeouts)

    def calm(self):
        self.process.before_write = None
        self.check()
        for consumer in list(self.held):
            self.delete(consumer)
        self.check()
        counters = self.ledger.read(Reader.counters)
        used = [counter.used for each in counters.values() for counter in each.values()]
        require(not any(used), "something is still counted after every consumer was deleted")

    def check(self):
        for host in self.totals:
            require(self.cloud.usages(host) == {"VCPU": self.use(host)}, f"{host} is miscounted")
        # Old members may have broken a policy, and an inventory may have shrunk below its use.
        faults = set(self.cloud.findings()) - {"group-policy", "over-ceiling"}
        require(not faults, f"the audit found {faults}")

    def interrupt(self, _):
        if self.depth < 3 and self.rng.random() < 0.5:
            self.seen["nova overtaken"] += 1
            self.step()

    def step(self):
        self.depth += 1
        servers = [s for s in self.groups if self.held[s] or s in self.migrations]
        idle = [each for each in servers if each not in self.busy]
        luck = self.rng.random()
        if luck < 0.1:
            self.edit_host()
        elif luck < 0.2 and (
            moving := [m for m in self.migrations.items() if m[1] not in self.busy]
        ):
            self.confirm(*self.rng.choice(moving))  # perhaps during the server's own claim
        elif luck < 0.5 or not idle:
            self.boot(stamped=True)
        else:
            self.act_on(self.rng.choice(idle))
        self.depth -= 1

    def act_on(self, server):
        migration, luck = self.migrations.get(server), self.rng.random()
        if migration in self.busy:
            return
        self.busy.add(server)
        if migration and not self.held[server] and luck < 0.8:
            self.claim(server, stamped=True)
        elif migration:
            self.hand_over(migration, server)
            del self.migrations[server]
        elif luck < 0.5:
            self.hand_over(server, migration := self.name("migration"))
            self.migrations[server] = migration
        elif luck < 0.7:
            self.evacuate(server)
        else:
            self.delete(server)
        self.busy.remove(server)

    def name(self, kind):
        self.seen[f"nova {kind}s"] += 1
        return f"{kind}{self.seen[f'nova {kind}s']}"

    def new_server(self, group):
        self.groups[server := self.name("server")] = group
        return server

    def boot(self, stamped):
        self.claim(self.new_server(self.rng.choice([None, *GROUPS])), stamped)

    def claim(self, server, stamped):
        host, size = self.rng.choice(list(self.totals)), self.rng.randint(1, 2)
        group = self.groups[server] if stamped else None
        members = [name for name, of in self.groups.items() if of == group]
        mark = group and stamp(group, *GROUPS[group], members)
        reply = self.unreliably(self.cloud.claim, server, {host: {"VCPU": size}}, mark)
        self.judge(reply, server, host, size, group)

    def evacuate(self, server):
        host, group = self.rng.choice(list(self.totals)), self.groups[server]
        if host not in self.held[server]:
            reply = self.cloud.evacuate(server, host)
            self.judge(reply, server, host, 1, None if group == "near" else group)

    def judge(self, reply, server, host, size, group):
        verdict = "granted"
        if self.use(host) + size > self.totals[host]:
            verdict = "capacity"
        elif group and not self.allows(group, server, host):
            verdict = GROUPS[group][0]
        self.seen[f"nova {verdict}"] += 1
        if verdict == "granted":
            require(reply.status == 204, f"{server} fits on {host}, but got {reply}")
            self.held[server][host] = size
        else:
            refused = reply.status == 409 and reply.code == "placement.undefined_code"
            require(refused and verdict in reply.detail, f"{server} broke {verdict}: {reply}")

    def allows(self, group, server, host):
        if host in self.hosts_of(server):
            return True
        others = [self.hosts_of(s) for s, of in self.groups.items() if of == group and s != server]
        there, (policy, most) = sum(host in each for each in others), GROUPS[group]
        return there < most if policy == "anti-affinity" else bool(there) or not any(others)

    def hosts_of(self, server):
        return {*self.held[server], *self.held.get(self.migrations.get(server), ())}

    def use(self, host):
        return sum(each.get(host, 0) for each in self.held.values())

    def hand_over(self, giver, receiver):
        self.busy |= (both := {giver, receiver} - self.busy)
        reply = self.unreliably(self.cloud.hand_over, giver, receiver)
        require(reply.status == 204, f"{giver} could not hand over to {receiver}: {reply}")
        self.held[receiver], self.held[giver] = self.held[giver], {}
        self.busy -= both

    def confirm(self, server, migration):
        self.busy.add(migration)
        self.delete(migration)
        del self.migrations[server]
        self.busy.remove(migration)

    def delete(self, consumer):
        reply = self.cloud.delete(consumer)
        require(reply.status == (204 if self.held[consumer] else 404), f"{consumer}: {reply}")
        self.held[consumer] = {}

    def edit_host(self):
        host, total = self.rng.choice(list(self.totals)), self.rng.randint(2, 8)
        if self.rng.random() < 0.5:
            reply = self.cloud.place(host, f"{host}/{self.name('name')}")
            require(reply.status == 200, f"{host} could not be renamed: {reply}")
            return
        reply = self.cloud.put(host, "inventories", {"VCPU": {"total": total}})
        if reply.status == 200:
            self.totals[host] = total
        else:
            require(reply.code == "placement.concurrent_update", f"{host}: {reply}")

    def unreliably(self, call, *args):
        """Sometimes the connection breaks at the commit, so that a stored write is sent again."""
        if self.depth != 1 or self.rng.random() < 0.8:
            return call(*args)
        self.process.before_write, self.process.writes_twice = None, True
        reply = call(*args)
        self.process.before_write, self.process.writes_twice = self.interrupt, False
        return reply
