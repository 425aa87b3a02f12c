"""The steps of a sequence that change something. Each takes the `Caller`."""

from tests.placement.conformance import pair
from tests.placement.conformance.caller import ODD_NAMES, SHARES


def _name(c):
    if c.providers and c.slips(0.08):
        return c.choice(list(c.providers.values()))["name"]
    return c.choice(ODD_NAMES) if c.chance(0.5) else f"node-{c.randrange(1000)}"


def create_provider(c):
    version = c.version(c.choice([0, 14]))
    body = {"name": _name(c), "uuid": c.provider() if c.slips() else c.spelt(c.uuid())}
    if c.slips(0.1):
        del body["uuid"]
    if version >= 14 and c.providers and c.chance(0.55):
        body["parent_provider_uuid"] = c.provider()
    c.call("POST", "/resource_providers", body, version)
    c.list_providers()


def rename_provider(c):
    c.call("PUT", f"/resource_providers/{c.provider()}", {"name": _name(c)})
    c.list_providers()


def move_provider(c):
    uuid = c.provider()
    name = c.providers[uuid]["name"] if uuid in c.providers and c.chance(0.8) else _name(c)
    body = {"name": name, "parent_provider_uuid": c.provider() if c.chance(0.65) else None}
    used = c.read(f"/resource_providers/{uuid}/allocations").get("allocations")
    before = c.providers.get(uuid, {}).get("root_provider_uuid")
    c.call("PUT", f"/resource_providers/{uuid}", body, c.version(c.choice([14, 37, 37])))
    c.list_providers()
    if used and before != c.providers.get(uuid, {}).get("root_provider_uuid"):
        c.pair.counts["providers in use moved to another tree"] += 1


def delete_provider(c):
    c.call("DELETE", f"/resource_providers/{c.provider()}")
    c.list_providers()


def _inventory(c):
    fields = {"total": c.choice([1, 2, 4, 8, 8, 16, 16, 100, 2**31 - 1])}
    for name, values in {
        "reserved": [0, 1, 1, 2, 8],
        "min_unit": [1, 2],
        "max_unit": [1, 2, 4, 1000],
        "step_size": [1, 2, 3],
        "allocation_ratio": [0.5, 1, 1.5, 1.1, 0.7, 16.0, *([0, -1, 1e30] * c.slips(0.3))],
    }.items():
        if c.chance(0.15):
            fields[name] = c.choice(values)
    return fields


def _inventories(c, uuid):
    """A body that replaces the provider's inventories, and mostly keeps their classes."""
    now = c.read(f"/resource_providers/{uuid}/inventories")
    kept = {
        name: fields if c.chance(0.6) else _inventory(c)
        for name, fields in sorted(now.get("inventories", {}).items())
        if c.chance(0.85)
    }
    return {
        "inventories": {c.resource_class(): _inventory(c) for _ in range(c.randint(1, 3))} | kept,
        "resource_provider_generation": c.generation(now.get("resource_provider_generation", 0)),
    }


def set_inventories(c, uuid=None):
    uuid = uuid or c.provider()
    c.call("PUT", f"/resource_providers/{uuid}/inventories", _inventories(c, uuid))


def add_inventory(c):
    body = _inventory(c) | {"resource_class": c.resource_class()}
    if c.chance(0.3):
        body["resource_provider_generation"] = c.randrange(3)
    c.call("POST", f"/resource_providers/{c.provider()}/inventories", body)


def change_inventory(c):
    path = f"/resource_providers/{c.provider()}"
    now = c.read(f"{path}/usages")
    usages = now.get("usages", {})
    name = c.choice(sorted(usages)) if usages and c.chance(0.8) else c.resource_class()
    body = _inventory(c)
    body["resource_provider_generation"] = c.generation(now.get("resource_provider_generation", 0))
    c.call("PUT", f"{path}/inventories/{name}", body)


def lower_inventory_below_use(c):
    held = c.read(f"/allocations/{c.choice(c.consumers)}")["allocations"]
    for uuid in c.some(sorted(held), 1, 1):
        name, amount = max(sorted(held[uuid]["resources"].items()), key=lambda each: each[1])
        body = {"total": amount, "reserved": 1}
        body["resource_provider_generation"] = held[uuid]["generation"]
        if c.call("PUT", f"/resource_providers/{uuid}/inventories/{name}", body).status == 200:
            c.pair.counts["inventories lowered below their use"] += 1


def delete_inventory(c):
    c.call("DELETE", f"/resource_providers/{c.provider()}/inventories/{c.resource_class()}")


def delete_inventories(c):
    c.call("DELETE", f"/resource_providers/{c.provider()}/inventories")


def _replace(c, uuid, part, values, version):
    path = f"/resource_providers/{uuid or c.provider()}/{part}"
    generation = c.generation(c.read(path).get("resource_provider_generation", 0))
    body = {part: values, "resource_provider_generation": generation}
    c.call("PUT", path, values if part == "aggregates" and version < 19 else body, version)


def set_traits(c, uuid=None):
    traits = [c.trait() for _ in range(c.randint(0, 3))] + [SHARES] * c.chance(0.25)
    _replace(c, uuid, "traits", traits, c.version(6))


def delete_traits(c):
    c.call("DELETE", f"/resource_providers/{c.provider()}/traits", version=c.version(6))


def set_aggregates(c, uuid=None):
    _replace(c, uuid, "aggregates", list(map(c.spelt, c.some(c.aggregates))), c.version(1))


def _trait(c):
    return c.choice(["CUSTOM_GREEN", "CUSTOM_" + "T" * c.choice([0, 248, 249]), c.trait()])


def put_trait(c):
    c.call("PUT", f"/traits/{_trait(c)}", version=c.version(6))


def delete_trait(c):
    c.call("DELETE", f"/traits/{_trait(c)}", version=c.version(6))


def _class(c):
    longest = "CUSTOM_" + "C" * c.choice([0, 248, 249])
    return c.choice(["CUSTOM_A", "CUSTOM_B", "CUSTOM_C", longest, c.resource_class()])


def create_class(c):
    c.call("POST", "/resource_classes", {"name": _class(c)}, c.version(2))


def put_class(c):
    """Before 1.7 this renames it."""
    version = c.version(2, last=c.choice([6, 39]))
    body = {"name": _class(c)} if version < 7 else None
    c.call("PUT", f"/resource_classes/{_class(c)}", body, version)


def delete_class(c):
    c.call("DELETE", f"/resource_classes/{_class(c)}", version=c.version(2))


def _wanted(c):
    """Amounts from one or two providers, mostly of classes that they have."""
    wanted = {}
    for uuid in [c.provider() for _ in range(c.choice([1, 1, 2]))]:
        has = sorted(c.read(f"/resource_providers/{uuid}/usages").get("usages", ()))
        names = c.some(has, 1, 2) if has and not c.slips(0.07) else [c.resource_class()]
        wanted[uuid] = {"resources": {name: c.choice([1, 1, 2, 2, 2, 4, 6]) for name in names}}
    return wanted


def _held(now):
    return pair.ordered(now["allocations"])


def _claim(c, now, wanted, version):
    """The body that gives `wanted` to a consumer, which has `now`."""
    body = {"allocations": wanted}
    if version < 12:
        body["allocations"] = [
            {"resource_provider": {"uuid": uuid}, "resources": each["resources"]}
            for uuid, each in wanted.items()
        ]
    if version >= 8:
        for key in "project_id", "user_id":
            body[key] = now[key] if key in now and c.chance(0.8) else c.choice(c.owners)
    if version >= 28:
        body["consumer_generation"] = c.generation(now.get("consumer_generation"))
    if version >= 34 and wanted and c.chance(0.3):
        body["mappings"] = {c.choice(["", "_a", "1"]): list(wanted)}
    if version >= 38:
        body["consumer_type"] = c.choice(["INSTANCE", "INSTANCE", "MIGRATION", "X_1"])
    return body


def _changed(c, now):
    """What a consumer asks for next: something new, more, the same, less or nothing."""
    held, way = _held(now), c.random()
    if way < 0.1:
        return {}
    if not held or way < 0.45:
        return _wanted(c)
    if way < 0.6:
        return held | _wanted(c)
    for each in held.values():
        change = c.choice([0, 0, -1, 1])
        each["resources"] = {k: max(1, n + change) for k, n in each["resources"].items()}
    return held


def allocate(c, wanted=None):
    consumer, version = c.choice(c.consumers), c.version()
    now = c.read(f"/allocations/{consumer}")
    body = _claim(c, now, wanted or _changed(c, now), version)
    return c.call("PUT", f"/allocations/{c.spelt(consumer)}", body, version)


def allocate_several(c):
    version, body = c.version(13), {}
    for consumer in c.some(c.consumers, 1, 3):
        now = c.read(f"/allocations/{consumer}")
        body[c.spelt(consumer)] = _claim(c, now, _changed(c, now), max(version, 13))
    c.call("POST", "/allocations", body, version)


def hand_over(c):
    """As Nova does when a move begins or is reverted."""
    version, (giver, taker) = c.version(13), c.sample(c.consumers, 2)
    gives, takes = c.read(f"/allocations/{giver}"), c.read(f"/allocations/{taker}")
    claims = [
        (giver, _claim(c, gives, _wanted(c) if c.chance(0.3) else {}, max(version, 13))),
        (taker, _claim(c, takes, _held(gives), max(version, 13))),
    ]
    c.call("POST", "/allocations", dict(c.sample(claims, 2)), version)


def deallocate(c):
    c.call("DELETE", f"/allocations/{c.spelt(c.choice(c.consumers))}")


def reshape(c):
    """Move one class to another provider, with most of what is allocated from it."""
    version, source, target = c.version(30), c.provider(), c.provider()
    inventories = {uuid: _inventories(c, uuid) for uuid in (source, target)}
    name = c.choice(list(inventories[source]["inventories"]))
    inventories[target]["inventories"][name] = inventories[source]["inventories"].pop(name)
    if c.chance(0.1):
        inventories[source]["inventories"] = {}
    claims = {}
    users = c.read(f"/resource_providers/{source}/allocations").get("allocations", ())
    for consumer in sorted(users):
        now = c.read(f"/allocations/{consumer}")
        wanted = {uuid: each["resources"] for uuid, each in _held(now).items()}
        if amount := wanted[source].pop(name, 0):
            there = wanted.setdefault(target, {})
            there[name] = there.get(name, 0) + amount
        wanted = {uuid: {"resources": each} for uuid, each in wanted.items() if each}
        if not c.slips(0.1):
            claims[consumer] = _claim(c, now, {} if c.slips(0.1) else wanted, max(version, 30))
    body = {"inventories": inventories, "allocations": claims}
    if c.call("POST", "/reshaper", body, version).status == 204 and claims:
        c.pair.counts["reshapes with allocations"] += 1
