"""Faults that other schedulers had with trees of providers."""

from reserver.scheduler.diagnosis import nearest_host
from reserver.scheduler.search import attempt


def numa(name, *sizes):
    nodes = [{"name": f"numa{n}", "inventory": {"VCPU": size}} for n, size in enumerate(sizes)]
    return {"name": name, "children": nodes}


def test_many_like_devices_are_placed_and_refused_with_little_work(make_world, monkeypatch):
    # Permuting the devices would take millions of steps, and end as "search-limit".
    monkeypatch.setattr(attempt, "WORK_PER_SEARCH", 500)
    monkeypatch.setattr(nearest_host, "WORK_PER_SOLVE", 500)
    monkeypatch.setattr(nearest_host, "SOLVES_PER_HOST", 12)
    devices = [{"name": f"gpu{n}", "inventory": {"VGPU": 1}} for n in range(16)]
    world = make_world([{"name": "a", "children": devices}])

    def parts(count):
        return {"parts": {f"p{n}": {"resources": {"VGPU": 1}} for n in range(count)}}

    (instance,) = world.client.boot(parts(8)).instances
    assert (instance.state, len(instance.allocations)) == ("running", 8)
    world.client.instance_release(instance.id)
    refused = world.client.boot(parts(17))
    assert (refused.state, refused.cause) == ("reverted", "no-capacity")
    assert "it has 16 VGPU free in all, not 17; 16 of the parts like 'p0'" in refused.reason
    assert world.client.explain(parts(17)).would_fit == parts(16)
    assert world.settled()


def test_a_part_needs_one_numa_node_and_the_reason_says_so(make_world):
    world = make_world([numa("A", 4, 4), numa("B", 6)])
    request = {"parts": {"cpu": {"resources": {"VCPU": 6}}}}
    booted = world.client.boot(request)
    assert (booted.state, [each.host for each in booted.claims]) == ("committed", ["B"])
    world.client.instance_release(booted.instances[0].id)
    world.client.host_disable("B")
    refused = world.client.boot(request)
    assert (refused.cause, refused.claims) == ("no-capacity", ())
    assert "no NUMA node has 6 VCPU free; 4 would fit on A." in refused.reason
    assert "Host B has room, but is disabled." in refused.reason
    assert "8" not in refused.reason
    assert world.client.capacity(request).count == 0
    assert world.client.boot(world.client.explain(request).would_fit).state == "committed"
    assert world.settled()
