"""Seeded fleets in use, each with a query, for the tests of explanations and capacity."""

import random

from tests.unit.scheduler.fleets import fleet, host, node, part
from tests.unit.scheduler.test_properties import (
    random_host,
    random_query,
    random_shape,
    random_use,
    some,
)


def gpu_host(rng, name):
    nodes = [
        node(
            f"n{n}",
            *(node(f"g{g}", VGPU=rng.choice([1, 1, 2, 5])) for g in range(rng.randint(0, 4))),
            VCPU=rng.randint(2, 16),
            MEMORY_MB=rng.randint(2, 16),
        )
        for n in range(rng.randint(1, 3))
    ]
    return host(name, *nodes, rack=rng.choice([None, "x", "y"]), zone=rng.choice("xy"))


def gpu_shape(rng):
    parts = {"cpu": part(VCPU=rng.randint(1, 6), MEMORY_MB=rng.randint(1, 4))}
    gpu = part(rng.randint(1, 3), VGPU=rng.choice([1, 1, 2]))
    parts |= dict.fromkeys(["a", "b"][: rng.randint(1, 2)], gpu)
    subtrees = some(rng, [list(parts), ["cpu", "a"]], 0.4)
    return {"parts": parts, "same_subtree": subtrees, "isolate": rng.random() < 0.3}


def case(seed):
    """The same seed gives an equal snapshot, scheduler and query."""
    rng = random.Random(seed)
    make_host, make_shape = (gpu_host, gpu_shape) if seed % 3 == 0 else (random_host, random_shape)
    snapshot, scheduler = fleet(strategy=rng.choice(["spread", "pack"]))
    for name in "abcde":
        each = make_host(rng, name)
        snapshot.put(each, random_use(rng, each))
        snapshot.set_condition(name, rng.choice(["up"] * 7 + ["silent"]), rng.random() < 0.2)
    snapshot.remove(rng.choice("bcdef"))
    return snapshot, scheduler, random_query(rng, make_shape(rng))


def with_filter(monkeypatch, function):
    """Makes `function` the plug-in of any name, with no package to install."""
    monkeypatch.setattr("reserver.scheduler.ranking.plugins.Plugin._load", lambda *_: function)
