"""Random fleets, evacuated. The rules are checked here from plain dicts, with no scheduler code."""

import collections
import itertools
import random

import pytest

from reserver.ledger import schema

POLICIES = ("affinity", "anti-affinity", "soft-affinity", "soft-anti-affinity")


def some(rng, chance, *values):
    return [each for each in values if rng.random() < chance]


def random_host(rng, name):
    zone = rng.choice(("z1", "z2"))
    host = {
        "name": name,
        "zone": zone,
        "rack": f"{zone}-r{rng.randrange(3)}",
        "cell": rng.choice(("c1", "c2")),
        "aggregates": some(rng, 0.6, "fast"),
        "traits": some(rng, 0.6, "CUSTOM_SSD", "CUSTOM_OLD"),
        "inventory": {"DISK_GB": rng.randint(10, 40)},
    }
    if rng.random() < 0.25:
        host["inventory"] |= {"VCPU": rng.randint(4, 16), "MEMORY_MB": rng.randint(8, 24)}
        return host
    host["children"] = [
        {
            "name": f"numa{node}",
            "inventory": {"VCPU": rng.randint(3, 10), "MEMORY_MB": rng.randint(4, 12)},
            "children": [
                {
                    "name": f"gpu{number}",
                    "inventory": {"VGPU": rng.randint(1, 2)},
                    "traits": some(rng, 0.6, "CUSTOM_A100"),
                }
                for number in range(rng.randint(0, 3))
            ],
        }
        for node in range(2)
    ]
    return host


def random_request(rng, hosts, groups):
    request = {
        "resources": {"DISK_GB": rng.randint(1, 6)},
        "traits": some(rng, 0.15, "CUSTOM_SSD", "!CUSTOM_OLD"),
        "count": rng.choice((1, 1, 2)),
    }
    cpu = {"VCPU": rng.randint(1, 4), "MEMORY_MB": rng.randint(1, 4)}
    if rng.random() < 0.5:
        request["resources"] |= cpu
    else:
        gpu = {"resources": {"VGPU": 1}, "traits": some(rng, 0.4, "CUSTOM_A100")}
        request["parts"] = {"cpu": {"resources": cpu}, "gpu": gpu | {"count": rng.randint(1, 2)}}
        request["same_subtree"] = some(rng, 0.6, ["cpu", "gpu"])
        if rng.random() < 0.3:
            request["parts"]["helper"] = {"resources": {"VCPU": 1}}
            request["isolate"] = True
    like = rng.choice(hosts)
    scope = {"host": like["name"], "zone": like["zone"], "cell": like["cell"], "aggregate": "fast"}
    request |= dict(some(rng, 0.12, *scope.items()))
    if rng.random() < 0.6:
        request["group"] = rng.choice(groups)
    return request


def random_groups(rng):
    groups = []
    for number, policy in enumerate((*POLICIES, *POLICIES[:2])):
        domain = rng.choice(("host", "host", "rack", "zone", "cell"))
        groups.append({"name": f"g{number}", "policy": policy, "domain": domain})
        if policy == "anti-affinity":
            groups[-1]["max_per_domain"] = rng.randint(1, 2)
    return groups


def providers(node, above=""):
    path = above + node["name"]
    yield path, node
    for child in node.get("children", ()):
        yield from providers(child, path + "/")


def has_traits(wanted, present):
    return all(each[1:] not in present if each[0] == "!" else each in present for each in wanted)


def check_instance(instance, request, host):
    tree = dict(providers(host))
    assert set(instance.allocations) <= set(tree)
    assert all(host[field] == request.get(field, host[field]) for field in ("zone", "cell"))
    assert "aggregate" not in request or request["aggregate"] in host["aggregates"]
    rest = collections.Counter(
        {(path, k): n for path, taken in instance.allocations.items() for k, n in taken.items()}
    )
    parts = request.get("parts", {})
    for name, part in parts.items():
        paths = instance.mappings[name]
        assert len(set(paths)) == len(paths) == part.get("count", 1)
        for path in paths:
            assert has_traits(part.get("traits", ()), tree[path].get("traits", ()))
            rest.subtract({(path, k): n for k, n in part["resources"].items()})
    # What the parts leave over is `resources`. Only CPUs and memory may span providers.
    rest = {key: n for key, n in rest.items() if n}
    assert {k for _, k in rest} == request["resources"].keys()
    for resource, amount in request["resources"].items():
        shares = [n for (_, k), n in rest.items() if k == resource]
        assert (sum(shares), min(shares) > 0) == (amount, True)
        assert len(shares) == 1 or resource in ("VCPU", "MEMORY_MB")
    serving = [host, *(tree[path] for path, _ in rest)]
    assert has_traits(request["traits"], {t for each in serving for t in each.get("traits", ())})
    for names in request.get("same_subtree", ()):
        paths = [path + "/" for name in names for path in instance.mappings[name]]
        assert any(all(path.startswith(top) for path in paths) for top in paths)
    if request.get("isolate"):
        for one, other in itertools.combinations(parts, 2):
            assert not set(instance.mappings[one]) & set(instance.mappings[other])


def check_rules(instances, requests, hosts):
    by_name = {host["name"]: host for host in hosts}
    tree = dict(each for host in hosts for each in providers(host))
    used, members, groups = collections.Counter(), collections.defaultdict(list), {}
    for instance in instances:
        request, host = requests[instance.id], by_name[instance.host]
        check_instance(instance, request, host)
        for path, taken in instance.allocations.items():
            used.update({(path, k): n for k, n in taken.items()})
        if group := request.get("group"):
            groups[group["name"]] = group
            members[group["name"]].append(host.get(group["domain"], host["name"]))
    for (path, resource), amount in used.items():
        assert amount <= tree[path]["inventory"].get(resource, 0), (path, resource)
    for name, group in groups.items():
        counts = collections.Counter(members[name])
        if group["policy"] == "affinity":
            assert len(counts) == 1, (group, counts)
        if group["policy"] == "anti-affinity":
            assert max(counts.values()) <= group["max_per_domain"], (group, counts)


def ledger_rows(world):
    def dump(reader):
        connection, tables = reader._connection, schema.counters.metadata.sorted_tables
        return [connection.execute(table.select()).all() for table in tables]

    return world.ledger.read(dump)


def routes(moves):
    return sorted((each.instance, each.from_, each.to) for each in moves.moved)


@pytest.mark.parametrize("seed", range(25))
def test_an_evacuation_does_what_it_planned_and_breaks_no_rule(make_world, monkeypatch, seed):
    rng, entropy = random.Random(seed), random.Random(-seed)
    # Ids break ties, so they follow the seed too.
    monkeypatch.setattr("reserver.model.ids.urandom", entropy.randbytes)
    monkeypatch.setattr("reserver.rpc.calls.token", lambda: entropy.randbytes(16).hex())
    hosts = [random_host(rng, f"h{number}") for number in range(rng.randint(4, 10))]
    world = make_world(hosts, strategy=rng.choice(("spread", "pack")))
    client, groups = world.client, random_groups(rng)
    asked = [random_request(rng, hosts, groups) for _ in range(len(hosts) * rng.randint(1, 3))]
    booted = zip(asked, client.boot_many(asked), strict=True)
    requests = {each.id: request for request, result in booted for each in result.instances}

    for _ in range(2):  # the second moves instances that have moved before
        world.run()
        before = {each.id: each.host for each in client.instance_list()}
        assert before.keys() == requests.keys()
        busy = sorted(set(before.values()))
        emptied = rng.sample(busy, rng.randint(1, min(3, len(busy))))

        rows, orders = ledger_rows(world), len(world.sent)
        plan = client.evacuate(emptied, plan=True)
        assert (ledger_rows(world), len(world.sent), plan.reservations) == (rows, orders, ())

        if rng.random() < 0.5:
            result = client.evacuate(emptied)
        else:
            result = client.evacuate(emptied, hold=True)
            assert {each.id: each.host for each in client.instance_list()} == before
            for id in rng.sample(result.reservations, len(result.reservations)):
                assert client.commit(id).state == "committed"
        world.run()

        for answer in (plan, result):
            named = [each.instance for each in (*answer.moved, *answer.failed)]
            assert sorted(named) == sorted(id for id in before if before[id] in emptied)
            assert all(each.reason for each in answer.failed)
            in_jobs = [id for job in answer.jobs for id in {step.instance for step in job}]
            assert sorted(in_jobs) == sorted(each.instance for each in answer.moved)
        assert routes(result) == routes(plan)
        assert all(before[id] == source and to not in emptied for id, source, to in routes(result))
        after = client.instance_list()
        assert {each.id: each.host for each in after} == before | {
            each.instance: each.to for each in result.moved
        }
        check_rules(after, requests, hosts)
        assert world.settled()
        for host in emptied:
            client.host_enable(host)
