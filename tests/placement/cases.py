"""Seeded random fleets, with some use, and a request for each."""

import random
from typing import NamedTuple

from reserver.model.specs.host import Allocations, Host, parse_host
from reserver.model.specs.request import Request, parse_request

A, B, C = TRAITS = ["CUSTOM_A", "CUSTOM_B", "HW_CPU_X86_AVX2"]
WANTED = [[A], [C], [f"!{B}"], [f"in:{A},{B}"], [A, C], [A, f"!{B}"], [f"in:{B},{C}", f"!{A}"]]


class Case(NamedTuple):
    hosts: list[Host]
    used: dict[str, Allocations]
    request: Request


def case(seed):
    rng = random.Random(seed)
    hosts = [_host(rng, name) for name in "abcde"[: rng.randint(3, 5)]]
    return Case(hosts, {host.name: _use(rng, host) for host in hosts}, _request(rng))


def _some(rng, items, chance):
    return [each for each in items if rng.random() < chance]


def _provider(rng, name, classes, children=()):
    def inventory():
        ratio = ("allocation_ratio", rng.choice([0.7, 1.5, 2.0]))
        sizes = _some(rng, [("reserved", rng.randint(1, 2)), ratio], 0.25)
        units = _some(
            rng, [("min_unit", 2), ("max_unit", rng.randint(2, 3)), ("step_size", 2)], 0.1
        )
        return {"total": rng.choice([2, 3, 4, 6, 8]), **dict(sizes + units)}

    return {
        "name": name,
        "inventory": {each: inventory() for each in classes},
        "traits": _some(rng, TRAITS, 0.5),
        "children": list(children),
    }


def _host(rng, name):
    def devices(most):
        return [_provider(rng, f"gpu{n}", ["VGPU"]) for n in range(rng.randint(0, most))]

    nodes = [
        _provider(rng, f"numa{n}", ["VCPU", *_some(rng, ["MEMORY_MB"], 0.9)], devices(2))
        for n in range(rng.choice([0, 1, 2, 2, 2]))
    ]
    classes = ["DISK_GB", *_some(rng, ["VCPU", "MEMORY_MB"], 0.2 if nodes else 1)]
    root = _provider(rng, name, classes, nodes + devices(1 if nodes else 3))
    where = {"zone": rng.choice("xxy"), "cell": rng.choice(["x", "x", None])}
    return parse_host(root | where | {"aggregates": _some(rng, "xy", 0.6)}, "host")


def _use(rng, host):
    used = {}
    for path, provider in host.providers():
        for resource, each in _some(rng, provider.inventory.items(), 0.3):
            if amounts := [n for n in range(1, each.capacity + 1) if each.allows(n)]:
                used.setdefault(path, {})[resource] = rng.choice(amounts)
    return used


def _request(rng):
    def traits(chance):
        return rng.choice(WANTED) if rng.random() < chance else []

    def amounts(classes):
        return {each: rng.choice([1, 1, 2, 2, 3]) for each in classes}

    parts = {}
    for name in "pqr"[: rng.choice([0, 1, 2, 2, 2, 3])]:
        classes = rng.choice([["VGPU"], ["VGPU"], ["VCPU"], ["VCPU", "MEMORY_MB"], []])
        parts[name] = {
            "resources": amounts(classes),
            "traits": traits(0.25 if classes else 1),
            "count": rng.choice([1, 1, 1, 2]),
        }
    sized = any(each["resources"] for each in parts.values())
    top = _some(rng, ["VCPU", "MEMORY_MB", "DISK_GB"], 0.35) or ([] if sized else ["VCPU"])
    subtrees = [rng.sample(list(parts), rng.randint(2, len(parts))) for _ in list(parts)[1:]]
    where = [("aggregate", "x"), ("aggregate", "y"), ("zone", "x"), ("cell", "x"), ("host", "a")]
    return parse_request(
        {
            "resources": amounts(top),
            "traits": traits(0.35),
            "parts": parts,
            "same_subtree": _some(rng, subtrees, 0.5),
            "isolate": len(parts) > 1 and rng.random() < 0.4,
            **dict(_some(rng, where, 0.07)),
        }
    )
