"""Small random fleets, and the best plan for each, found by trying every sequence of moves.

It shares no code with the planner or the scheduler.
"""

import functools
import itertools
import random
from collections import Counter
from typing import NamedTuple

from reserver.model.specs.host import parse_fleet
from reserver.model.specs.request import parse_request
from tests.unit.scheduler.brute_force import flat, ways


class Guest(NamedTuple):
    raw: dict
    host: str
    taken: frozenset  # pairs of (path, class) and an amount

    @property
    def request(self):
        return parse_request(self.raw)


def _random_host(rng, name, trees):
    host = {"name": name, "zone": rng.choice("xy"), "traits": ["CUSTOM_A"] * (rng.random() < 0.7)}
    if not trees:
        return host | {"inventory": {"VCPU": rng.randint(3, 8), "MEMORY_MB": rng.randint(4, 9)}}
    nodes = [
        {
            "name": f"n{number}",
            "inventory": {"VCPU": {"total": rng.randint(2, 4), "max_unit": rng.choice([2, 9, 9])}},
            "children": [
                {"name": f"g{gpu}", "inventory": {"VGPU": rng.randint(1, 3)}}
                for gpu in range(rng.choice([0, 1, 1, 2]))
            ],
        }
        for number in range(2)
    ]
    return host | {"children": nodes}


def _random_request(rng, trees, groups):
    request = {"traits": ["CUSTOM_A"] * (rng.random() < 0.15)}
    if not trees:
        request["resources"] = {"VCPU": rng.randint(1, 4), "MEMORY_MB": rng.randint(1, 4)}
    elif rng.random() < 0.5:
        request["resources"] = {"VCPU": rng.randint(1, 4)}
    else:
        gpu = {"resources": {"VGPU": rng.randint(1, 2)}, "count": rng.choice([1, 1, 1, 2])}
        request["parts"] = {"cpu": {"resources": {"VCPU": rng.randint(1, 2)}}, "gpu": gpu}
        request["same_subtree"] = [["cpu", "gpu"]] * (rng.random() < 0.6)
    if rng.random() < 0.1:
        request["zone"] = rng.choice("xy")
    return request | ({"group": rng.choice(groups)} if rng.random() < 0.4 else {})


class Case:
    def __init__(self, seed):
        rng = random.Random(seed)
        trees = seed % 3 == 0
        self.raw_hosts = [_random_host(rng, name, trees) for name in "abcd"[: rng.randint(3, 4)]]
        self.hosts = {each.name: each for each in parse_fleet({"hosts": self.raw_hosts})}
        self.guests = []
        groups = [
            {"name": policy, "policy": policy, "domain": rng.choice(["host", "zone"])}
            for policy in ("affinity", "anti-affinity")
        ]
        for _ in range(12):
            raw = _random_request(rng, trees, groups)
            # The first host gets the most, since it is the one that is evacuated.
            new = Guest(raw, rng.choice(["a", *self.hosts]), frozenset())
            if fitting := list(self._ways(self.guests, None, new, new.host)):
                self.guests.append(rng.choice(fitting))
        del self.guests[5 if trees else 7 :]
        numbers = range(len(self.guests))
        self.leaving = ["a"] if rng.random() < 0.6 else []
        self.asked = [n for n in numbers if self.guests[n].host == "a"]
        if not self.leaving:
            self.asked = sorted(rng.sample(numbers, min(len(numbers), rng.randint(2, 4))))
        self.shuffle, self.ignore_group = rng.random() < 0.35, rng.random() < 0.15

    def best(self):
        """How many of those asked for can move, and how few others that takes."""

        @functools.cache
        def best_from(state):
            moved = {n for n, each in enumerate(state) if each != self.guests[n]}
            best = len(moved.intersection(self.asked)), -len(moved.difference(self.asked))
            if best[0] == len(self.asked):
                return best
            return max([best, *(best_from(_State(each)) for each in self.next_states(state))])

        most, others = best_from(_State(self.guests))
        return most, -others

    def next_states(self, state):
        movable = range(len(state)) if self.shuffle else self.asked
        waiting = [n for n in movable if state[n] == self.guests[n]]
        for number in waiting:
            yield from self.after_step(state, [number], None)
        group = [n for n, each in enumerate(state) if _policy(each) == "affinity"]
        # A group leaves its domain as one, and so is asked for as one.
        if len(group) > 1 and {*group} <= {*waiting} and len({n in self.asked for n in group}) == 1:
            yield from self.after_step(state, group, None)

    def after_step(self, state, numbers, hosts, breaks_policy=None):
        """Each state that these guests reach by moving at once, to given hosts or to any."""
        breaks = self.ignore_group if breaks_policy is None else breaks_policy
        partial = [[]]
        for at, number in enumerate(numbers):
            allowed = [hosts[at]] if hosts else self.hosts
            allowed = [h for h in allowed if h not in (state[number].host, *self.leaving)]
            partial = [
                [*arrived, new]
                for arrived in partial
                for host in allowed
                for new in self._ways([*state, *arrived], numbers, state[number], host, breaks)
            ]
        for arrived in partial:
            new = dict(zip(numbers, arrived, strict=True))
            yield [new.get(number, each) for number, each in enumerate(state)]

    def _ways(self, present, moving, guest, host, breaks_policy=False):
        """Those that are `moving` still have their room, but no longer count in their groups."""
        zone, rule = self.hosts[host].zone, guest.raw.get("group")
        if guest.raw.get("zone", zone) != zone:
            return
        if rule and not breaks_policy:
            others = (g for n, g in enumerate(present) if n not in (moving or ()))
            domains = {self._domain(g.host, rule) for g in others if g.raw.get("group") == rule}
            is_among = self._domain(host, rule) in domains
            if is_among if rule["policy"] == "anti-affinity" else domains and not is_among:
                return
        room = flat(self.hosts[host].capacity())
        for each in present:
            room.subtract(dict(each.taken))
        for taken in self._layouts(host, guest):
            if all(amount <= room[key] for key, amount in taken):
                yield Guest(guest.raw, host, taken)

    def _layouts(self, host, guest):
        known = self.__dict__.setdefault("_known", {})
        if (key := (host, repr(guest.raw))) not in known:
            found = (
                frozenset(Counter(t).items()) for t, _ in ways(self.hosts[host], guest.request)
            )
            known[key] = list(dict.fromkeys(found))
        return known[key]

    def _domain(self, host, rule):
        return self.hosts[host].domain(rule["domain"])


class _State(tuple):
    def __hash__(self):
        return hash(tuple(itertools.chain.from_iterable(each[1:] for each in self)))


def _policy(guest):
    return guest.raw.get("group", {}).get("policy")
