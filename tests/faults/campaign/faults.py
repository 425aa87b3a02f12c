"""The faults, and a seeded storm of them."""

import contextlib
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tests.integration.cloud import until

# Of every 100 faults. Pauses are the most because a daemon takes seconds of CPU to start.
MIX = {
    ("pause", "worker"): 30,
    ("pause", "agent"): 24,
    ("pause", "cleanup"): 14,
    ("kill", "worker"): 7,
    ("kill", "agent"): 6,
    ("kill", "cleanup"): 3,
    ("restart", "database"): 2,
    ("kill", "database"): 2,
    ("restart", "broker"): 1,
    ("kill", "broker"): 1,
    ("silence", "database connections"): 3,
    ("silence", "bus connections"): 3,
    ("clone", "agent"): 2,
    ("overload", "workers"): 2,
}
_GAP_SECONDS, _LONGEST_GAP_SECONDS = 0.5, 2.5


class Fault(NamedTuple):
    action: str
    role: str
    seconds: float  # of a pause

    @property
    def kind(self):
        return f"{self.action} {self.role}"

    def inflict(self, victim):
        """Returns once the victim serves again. Silenced connections stay silent for ever."""
        if self.action == "pause":
            with victim.frozen():
                time.sleep(self.seconds)
        elif self.action in ("silence", "clone", "overload"):
            getattr(victim, self.action)()
        elif self.role in ("database", "broker"):
            victim.stop(kill=self.action == "kill")
            victim.start()
        else:
            victim.is_ready()  # raises if it has died by itself
            victim.restart(signal.SIGKILL)
            until(victim.is_ready, 180, f"{victim.name} to start again")


def plan(seed, lease):
    """Faults without end. A quarter of the pauses outlast the lease."""
    dice = random.Random(seed)
    deck = [kind for kind, share in MIX.items() for _ in range(share)]
    while True:
        dice.shuffle(deck)
        for action, role in deck:
            leases = dice.uniform(1.1, 3) if dice.random() < 0.25 else dice.uniform(0.05, 0.5)
            yield Fault(action, role, leases * lease), dice.random(), dice.random()


def storm(victims, seed, lease, enough, progress):
    """Inflict overlapping faults until `enough(count)`, and give them once all have ended.

    Each fault waits a little for `progress()` to rise by one. Otherwise the faults would leave
    no time for work, and would find none to disturb.
    """
    faults, latest = [], {}
    with ThreadPoolExecutor(sum(map(len, victims.values()))) as pool:
        for fault, which, gap in plan(seed, lease):
            if enough(len(faults)):
                break

            def free(role=fault.role):
                return [v for v in victims[role] if v not in latest or latest[v].done()]

            choice = until(free, 300, f"a {fault.role} to come back")
            victim = choice[int(which * len(choice))]
            if victim in latest:
                latest[victim].result()
            latest[victim] = pool.submit(fault.inflict, victim)
            faults.append(fault)
            goal = progress() + 1
            with contextlib.suppress(TimeoutError):
                until(lambda goal=goal: progress() >= goal, _LONGEST_GAP_SECONDS)
            time.sleep(gap * _GAP_SECONDS)
    for each in latest.values():
        each.result()
    return faults
