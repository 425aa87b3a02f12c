"""Imports with --external, of saved data. tests/integration/placement has a real Placement."""

import copy
import random

import pytest

from reserver.errors import BadInput, Forbidden, Refused, Unavailable
from reserver.importers.sources import placement
from reserver.ledger.database import Database
from reserver.ledger.store import Ledger
from reserver.model.specs.placement_state import UNFINISHED, parse_state
from reserver.worker.switch import guard, importing, state
from tests.placement.inprocess import Cloud, stamp, uuid_of
from tests.world import flat, vcpu, vm

SHARES = "MISC_SHARES_VIA_AGGREGATE"
FIELDS = {"reserved": 0, "min_unit": 1, "max_unit": 1000, "step_size": 1, "allocation_ratio": 1.0}
OLD, NEW = "http://old.example", "http://new.example"


def provider(key, parent=None, traits=(), aggregates=(), name=None, generation=3, **totals):
    return {
        "uuid": uuid_of(key),
        "name": name or key,
        "generation": generation,
        "parent_provider_uuid": parent and uuid_of(parent),
        "inventories": {each: {"total": total, **FIELDS} for each, total in totals.items()},
        "traits": sorted(traits),
        "aggregates": sorted(map(uuid_of, aggregates)),
    }


def consumer(project="p", generation=2, kind="INSTANCE", **held):
    return {
        "allocations": {uuid_of(name): {"resources": each} for name, each in held.items()},
        "project_id": project,
        "user_id": "u",
        "consumer_generation": generation,
        "consumer_type": kind,
    }


def saved(providers, **consumers):
    return {
        "resource_providers": providers,
        "consumers": {uuid_of(name): each for name, each in consumers.items()},
        "traits": [],
        "resource_classes": [],
        "source": {"url": OLD, "read_at": 1000},
    }


def small_cloud():
    hosts = [provider(name, aggregates=["shared"], VCPU=4) for name in "ab"]
    return saved(
        [*hosts, provider("nfs", traits=[SHARES], aggregates=["shared"], DISK_GB=100)],
        web=consumer(a={"VCPU": 1}, nfs={"DISK_GB": 10}),
        db=consumer(b={"VCPU": 2}),
    )


def digest(ledger):
    return parse_state(ledger.read(state.document)).digest()


@pytest.fixture
def nova(world):
    return Cloud(world.ledger)


def bring(world, document, **flags):
    return world.admin.fleet_import(document, external=True, **flags)


def assert_holds(nova, document):
    assert digest(nova.ledger) == parse_state(document).digest()
    for each in document["resource_providers"]:
        held = [c["allocations"].get(each["uuid"]) for c in document["consumers"].values()]
        used = {
            name: sum(share["resources"].get(name, 0) for share in filter(None, held))
            for name in each["inventories"]
        }
        found = nova.must("GET", f"/resource_providers/{each['uuid']}/usages")
        assert found == {"usages": used, "resource_provider_generation": each["generation"]}
    assert nova.findings() == []


def random_cloud(rng):
    """Any two share most of their UUIDs and names, but not which has which, nor their parents."""
    keys = rng.sample("abcdefgh", rng.randint(5, 8))
    names = rng.sample([*"abcdef", "a/b", "a_b", "a_numa", "é 'x'"], len(keys))
    providers, classes = [], ["VCPU", "DISK_GB", "CUSTOM_A", "CUSTOM_B"]
    for at, (key, name) in enumerate(zip(keys, names, strict=True)):
        totals = {each: rng.choice([100, 200]) for each in rng.sample(classes, rng.randint(0, 3))}
        parent = rng.choice([None, None, *keys[: min(at, 3)]])
        traits = rng.sample([SHARES, "CUSTOM_T", "COMPUTE_STATUS_DISABLED"], rng.randint(0, 2))
        aggregates = rng.sample("xy", rng.randint(0, 2))
        providers.append(
            provider(key, parent, traits, aggregates, name, rng.randrange(3), **totals)
        )
    stocked = [(key, p["inventories"]) for key, p in zip(keys, providers, strict=True)]
    consumers = {}
    for name in rng.sample("uvwxyz", rng.randint(0, 6)):
        some = [(key, have) for key, have in rng.sample(stocked, 2) if have]
        if held := {key: {rng.choice(sorted(have)): rng.randint(1, 2)} for key, have in some}:
            details = rng.choice("pq"), rng.randint(1, 2), rng.choice([None, "MIGRATION"])
            consumers[name] = consumer(*details, **held)
    rng.shuffle(providers)
    return saved(providers, **consumers)


def nudged(rng, document):
    """Two providers swap names, which raises no generation and changes nothing else."""
    document = copy.deepcopy(document)
    one, other = rng.sample(document["resource_providers"], 2)
    one["name"], other["name"] = other["name"], one["name"]
    return document


def test_each_import_leaves_exactly_its_source_whatever_was_there(ledger_url):
    rng, ledger = random.Random(1), Ledger(database := Database(ledger_url))
    clouds = [random_cloud(rng) for _ in range(10)]
    for document in [each for one in clouds for each in (one, nudged(rng, one))]:
        ledger.decide(importing.import_external, parse_state(document), False, False)
        assert_holds(Cloud(ledger), document)
        writes, _ = ledger.read(importing.import_external, parse_state(document), False, False)
        assert not writes
    database.close()


def test_it_says_what_changes_and_a_dry_run_changes_nothing(world, nova):
    first = bring(world, small_cloud())
    assert (first.added, first.pools, first.instances) == (("a", "b", "nfs"), ("nfs",), 2)
    later = saved([provider("a", VCPU=8), provider("c", CUSTOM_X=1)], web=consumer(a={"VCPU": 1}))
    for dry_run, left in ((True, small_cloud()), (False, later)):
        result = bring(world, later, dry_run=dry_run)
        assert (result.added, result.changed, result.removed) == (("c",), ("a",), ("b", "nfs"))
        assert (result.freed, result.instances, result.names) == ((uuid_of("db"),), 2, 1)
        assert_holds(nova, left)


def test_an_overfull_provider_is_taken_as_it_is_and_takes_no_more(world, nova):
    bring(world, saved([provider("a", VCPU=4)], web=consumer(a={"VCPU": 6})))
    assert nova.usages("a") == {"VCPU": 6}
    assert nova.claim("new", "a").status == 409


@pytest.mark.parametrize(
    "write",
    [
        lambda nova: nova.claim("new", "a"),
        lambda nova: nova.delete("db"),
        lambda nova: nova.hand_over("db", "migration"),
        lambda nova: nova.put("a", "traits", ["COMPUTE_STATUS_DISABLED"]),
        lambda nova: nova.place("a", "renamed"),
        lambda nova: nova.call("PUT", "/traits/CUSTOM_NEW"),
    ],
    ids=["claim", "delete", "migration", "trait", "rename", "name"],
)
def test_only_overwrite_undoes_what_nova_has_written_since(world, nova, write):
    bring(world, small_cloud())
    assert write(nova).status < 300
    before = digest(world.ledger)
    with pytest.raises(Refused, match=r"Nova has probably switched.*--overwrite"):
        bring(world, small_cloud())
    bring(world, small_cloud(), overwrite=True, dry_run=True)
    assert digest(world.ledger) == before
    bring(world, small_cloud(), overwrite=True)
    assert_holds(nova, small_cloud())


def test_a_ledger_that_nova_filled_itself_is_guarded_too(world, nova):
    nova.provider("a", VCPU=4)
    nova.claim("new", "a")
    with pytest.raises(Refused, match="would free 1 of its 1 consumers"):
        bring(world, small_cloud())


@pytest.mark.parametrize("host", ["a", "b"])
def test_a_claim_that_crosses_an_import_is_kept(world, nova, host):
    bring(world, small_cloud())
    later = saved([provider("a", VCPU=8, generation=4)], web=consumer(a={"VCPU": 1}))
    writes, _ = world.ledger.read(importing.import_external, parse_state(later), False, False)
    assert nova.claim("new", host).status == 204
    assert world.ledger.write([writes]) == [False]
    assert list(nova.consumer("new")["allocations"]) == [uuid_of(host)]


def test_of_two_imports_at_once_only_one_is_stored(world, nova):
    other = parse_state(saved([provider("c", VCPU=1)]))
    writes, _ = world.ledger.read(importing.import_external, other, False, False)
    bring(world, small_cloud())
    assert world.ledger.write([writes]) == [False]
    assert_holds(nova, small_cloud())


def test_a_server_keeps_its_group_when_it_is_imported_again(world, nova):
    bring(world, small_cloud())
    nova.claim("new", "a", stamp("g"))
    moved = small_cloud()
    moved["consumers"][uuid_of("new")] = consumer(b={"VCPU": 1})
    bring(world, moved, overwrite=True)
    assert [nova.claim("next", host, stamp("g")).status for host in "ba"] == [409, 204]


def test_after_the_way_back_only_that_placement_as_it_is_now_may_be_imported(world, nova):
    bring(world, small_cloud())
    stale = digest(world.ledger)
    nova.claim("new", "a")
    with pytest.raises(Refused, match="changed during the export"):
        world.ledger.decide(guard.confirm_export, stale, NEW, 2000)
    world.ledger.decide(guard.confirm_export, digest(world.ledger), NEW, 2000)
    for url, read_at, why in ((OLD, 3000, "from elsewhere"), (NEW, 1999, "before that")):
        with pytest.raises(Refused, match=f"Nova went back to {NEW} .* {why}"):
            bring(world, small_cloud() | {"source": {"url": url, "read_at": read_at}})
    bring(world, small_cloud() | {"source": {"url": NEW, "read_at": 3000}})
    assert_holds(nova, small_cloud())


@pytest.mark.parametrize(
    ("document", "error", "why"),
    [
        (saved([]), Refused, "no resource providers"),
        (saved([provider("z", VCPU=1)]), Refused, "another cloud"),
        (small_cloud() | {"traits": [UNFINISHED]}, Refused, "unfinished export"),
        (small_cloud() | {"source": {"changing": True}}, Unavailable, "kept changing"),
    ],
)
def test_not_even_overwrite_takes_a_source_that_is_surely_wrong(world, nova, document, error, why):
    bring(world, small_cloud())
    with pytest.raises(error, match=why):
        bring(world, document, overwrite=True)
    assert_holds(nova, small_cloud())


@pytest.mark.parametrize(
    ("document", "why"),
    [
        ({"hosts": flat(1)}, "takes a Placement service's URL"),
        ({"resource_providers": []}, "save it again"),
        (saved([provider("a"), provider("a", name="b")]), r"\[1\]: duplicate provider"),
        (saved([provider("a"), provider("b", name="a")]), r"\[1\]: duplicate name"),
        (saved([provider("a", "b"), provider("b", "a")]), "no root provider"),
        (saved([provider("a") | {"uuid": "a"}]), r"\[0\].uuid: expected a UUID"),
        (saved([provider("a", generation=-1)]), "generation"),
        (saved([provider("a", traits=["fast"])]), r"\[0\].traits"),
        (saved([provider("a", VCPU=0)]), "VCPU.total"),
        (saved([provider("a")], web=consumer(b={"VCPU": 1})), "no provider has the uuid"),
        (saved([provider("a")], web=consumer(a={"VCPU": 1})), "no inventory of 'VCPU'"),
        (saved([provider("a", VCPU=1)], web=consumer(a={"VCPU": 0})), "allocations.VCPU"),
    ],
)
def test_bad_data_is_named_and_nothing_is_stored(world, document, why):
    with pytest.raises(BadInput, match=why):
        bring(world, document)
    assert world.admin.host_list() == []


def test_only_an_admin_may_switch(world):
    member = {"project_id": "p", "roles": ["member"]}
    for method, arguments in {
        "fleet_import": {"fleet": small_cloud(), "external": True},
        "fleet_export": {"external": True},
        "fleet_exported": {"digest": "0", "url": NEW, "read_at": 1},
    }.items():
        with pytest.raises(Forbidden):
            world.workers[0].call(member, method, arguments)


def import_plainly(world, as_released=False):
    """Release 0.1.0 stored no UUIDs, and knew no pools."""
    document = small_cloud()
    for each in document["resource_providers"]:
        del each["generation"]
        each["traits"] = [] if as_released else each["traits"]
    fleet = placement.from_saved(document)
    for each in fleet["hosts"] if as_released else ():
        del each["uuid"]
    world.admin.fleet_import(fleet)


@pytest.mark.parametrize("as_released", [True, False])
def test_hosts_of_a_plain_import_stay_ours_until_they_are_imported_as_external(
    world, nova, as_released
):
    import_plainly(world, as_released)
    world.admin.host_set("a", rack="r1")
    assert {each.backend for each in world.admin.host_list()} == {"agent"}
    assert nova.must("GET", "/resource_providers") == {"resource_providers": []}
    assert world.admin.quota_show("p").used["VCPU"] == 3
    document = small_cloud()
    del document["consumers"][uuid_of("db")]
    result = bring(world, document)
    assert (result.converted, result.added) == (("a", "b", "nfs"), ())
    assert result.freed == (uuid_of("db"),)
    assert_holds(nova, document)
    assert {each.backend for each in world.admin.host_list()} == {"external"}
    assert world.admin.host_show("a").rack == "r1"
    assert not any(world.admin.quota_show("p").used.values())
    assert world.admin.fleet_export() == {"hosts": []}
    assert nova.claim("new", {"b": {"VCPU": 4}, "nfs": {"DISK_GB": 90}}).status == 204


def test_a_plainly_imported_host_that_is_gone_is_named_and_gives_up_its_share_of_a_pool(
    world, nova
):
    import_plainly(world)
    document = small_cloud()
    del document["resource_providers"][0], document["consumers"][uuid_of("web")]
    [warning] = bring(world, document).warnings
    assert warning.endswith("delete them: a")
    assert_holds(nova, document)


def test_a_host_that_has_our_agent_or_our_guest_does_not_become_external(world):
    world.add_hosts(flat(4))
    guest = world.client.boot(vcpu()).instances[0]
    with pytest.raises(Refused, match="agents serve these hosts of Placement: 'a'"):
        bring(world, small_cloud())
    world.admin.host_fence("a")
    with pytest.raises(Refused, match="own guests: 'a'"):
        bring(world, small_cloud())
    world.client.instance_release(guest.id)
    assert bring(world, small_cloud()).converted == ("a",)
    assert (world.used()["a"], world.findings()) == (1, ())


def test_a_pool_that_our_own_guest_uses_does_not_become_external(world):
    import_plainly(world)
    world.add_hosts(flat(9, name="own", aggregates=[uuid_of("shared")]))
    world.admin.host_disable(["a", "b"])
    assert world.client.boot(vm(5)).state == "committed"
    with pytest.raises(Refused, match="own guests: 'nfs'"):
        bring(world, small_cloud())


def test_a_provider_that_looks_like_one_of_our_hosts_is_refused(make_world):
    world = make_world([{"name": "node1", "inventory": {"VCPU": 4}}])
    with pytest.raises(Refused, match="counted twice"):
        bring(world, saved([provider("node1.example.org", VCPU=4)]))
