"""`reserver show req-...` says what became of a request of Nova's."""

import threading

import pytest

from reserver.errors import NotFound, Unavailable
from reserver.model.specs.host import NOVA_DISABLED, SHARES
from reserver.placement import failure_log
from reserver.worker.housekeeping import archive
from tests.placement.inprocess import stamp, uuid_of
from tests.world import vcpu

X, Y = uuid_of("x"), uuid_of("y")


@pytest.fixture
def outcome(cloud, world):
    def show(request_id="req-1"):
        assert cloud.api.failures.flush(20)
        return world.admin.show(request_id)

    cloud.request_id = "req-1"
    return show


@pytest.fixture
def why(cloud, outcome):
    def ask(query):
        cloud.request_id = f"req-{uuid_of(query)}"
        assert cloud.candidates(query) == []
        return outcome(cloud.request_id).reason

    return ask


def test_an_empty_answer_is_a_reverted_reservation_with_its_query(cloud, world, outcome):
    cloud.candidates(f"resources=VCPU:6&root_required=!{NOVA_DISABLED}")
    found = outcome()
    assert (found.kind, found.state, found.cause) == ("allocation", "reverted", "no-capacity")
    assert found.reason == (
        "No host fits: 3 hosts with no room for VCPU=6. "
        "On the nearest host, it has 4 VCPU free, not 6; 4 VCPU would fit on a."
    )
    assert "resources=VCPU:6&root_required=!COMPUTE" in found.history[0].detail
    assert [each.id for each in world.admin.list(state="reverted")] == [found.id]
    assert cloud.findings() == []


def test_conditions_that_a_request_cannot_state_are_named(cloud, why):
    cloud.put("a", "aggregates", [X])
    cloud.put("b", "aggregates", [X, Y])
    cloud.put("a", "traits", [NOVA_DISABLED])
    reason = why(f"resources=VCPU:1&member_of={X}&member_of=!{Y}&root_required=!{NOVA_DISABLED}")
    assert reason.startswith(
        f"No host fits: 1 host disabled, 1 host outside aggregate '{X}', "
        f"1 host in the forbidden aggregate '{Y}'."
    )
    assert f"1 host outside aggregate '{min(X, Y)}' or " in why(
        f"resources=VCPU:5&member_of=in:{X},{Y}"
    )
    assert "2 hosts not named 'c', 1 host with no room" in why(
        f"resources=VCPU:5&in_tree={uuid_of('c')}"
    )
    assert why(f"resources=VCPU:1&in_tree={X}") == f"No provider has the UUID {X}."
    assert "3 hosts not matching the traits HW_CPU_X86_AVX2" in why(
        "resources=VCPU:1&root_required=HW_CPU_X86_AVX2"
    )


def test_a_pool_is_no_host_and_is_named_when_it_is_short(cloud, why):
    cloud.provider("ceph", traits=[SHARES], DISK_GB=100)
    for each in ("ceph", "a", "b"):
        cloud.put(each, "aggregates", [X])
    assert why("resources=VCPU:1,DISK_GB:200") == (
        "No host fits: 3 hosts short of DISK_GB=200 (pools included). "
        "The pool with the most DISK_GB, ceph, has 100 free, not 200."
    )
    assert why("resources=VCPU:6,DISK_GB:10") == (
        "No host fits: 1 host short of DISK_GB=10 (pools included), 2 hosts with no room for "
        "VCPU=6. On the nearest host, it has 4 VCPU free, not 6; 4 VCPU would fit on a."
    )


def test_a_query_that_only_our_own_rules_would_serve_is_not_said_to_fit(cloud, why):
    cloud.provider("n", traits=["HW_CPU_X86_AVX2"])
    for node in ("n0", "n1"):
        cloud.provider(node, parent="n", VCPU=8)
    # Our own boots may span NUMA nodes, and may take a trait from the root.
    assert "no NUMA node has 12 VCPU free; 8 would fit on n." in why("resources=VCPU:12")
    assert why("resources=VCPU:6&required=HW_CPU_X86_AVX2") == (
        "No host fits: 3 hosts not matching the traits HW_CPU_X86_AVX2, 1 host with no layout "
        "that meets the whole query. Without the query's required, n would have room."
    )
    assert "would fit" not in why("resources=VCPU:12&required=HW_CPU_X86_AVX2")


def test_room_that_is_freed_before_the_explanation_does_not_make_it_fit(
    cloud, outcome, monkeypatch
):
    asked = threading.Event()
    store = failure_log.FailureLog._store
    monkeypatch.setattr(failure_log.FailureLog, "_store", lambda *a: asked.wait() and store(*a))
    assert cloud.candidates("resources=VCPU:6") == []  # the answer does not wait for the record
    cloud.provider("large", VCPU=8)
    asked.set()
    assert outcome().reason.startswith("No host fitted when Nova asked")


def test_refused_claims_are_shown_unless_a_later_one_succeeds(cloud, world, outcome):
    cloud.claim("first", "a", stamp("g"))
    cloud.claim("full", {"b": {"VCPU": 4}})
    cloud.request_id = "req-2"
    assert [cloud.claim("second", host, stamp("g")).status for host in "ba"] == [409, 409]
    found = outcome("req-2")
    assert (found.cause, found.project, found.name) == ("refused", "p", uuid_of("second"))
    assert "2 claims were refused. The anti-affinity group" in found.reason

    cloud.request_id = "req-3"
    assert [cloud.claim("third", host, stamp("g")).status for host in "ac"] == [409, 204]
    assert [each.host for each in outcome("req-3").instances] == ["c"]
    assert len(world.admin.list(state="reverted")) == 1


def test_a_migration_that_finds_no_host_shows_that_and_not_its_undoing(cloud, outcome):
    cloud.claim("vm", "a")
    cloud.request_id = "req-2"
    cloud.hand_over("vm", "migration")
    cloud.candidates("resources=VCPU:6")
    cloud.hand_over("migration", "vm")
    found = outcome("req-2")
    assert (found.cause, len(found.related)) == ("no-capacity", 4)


def test_of_the_two_queries_for_pinned_cpus_the_first_or_the_claim_counts(cloud, outcome):
    cloud.candidates("resources=PCPU:6")
    cloud.candidates("resources=VCPU:6")
    found = outcome()
    assert "No host has any PCPU" in found.reason
    assert "no room for VCPU=6" in found.history[-1].detail
    cloud.claim("vm", "a")
    assert (outcome().state, outcome().related) == ("committed", (found.id,))


def test_a_key_comes_first_and_a_request_id_changes_nothing(cloud, world, outcome):
    cloud.candidates("resources=VCPU:6")
    assert outcome().kind == "allocation"
    with pytest.raises(NotFound):
        world.admin.cancel("req-1")
    with pytest.raises(NotFound, match="Nova's own filters"):
        world.admin.show("req-1", project="other")
    keyed = world.client.boot(vcpu(key="req-1"))
    assert outcome().id == keyed.id


def test_it_is_still_found_in_the_archive(cloud, world, outcome):
    cloud.candidates("resources=VCPU:6")
    reason = outcome().reason
    world.ms += world.timeouts.archive_ms + 1000
    archive.archive_some(world.ledger, world.timeouts)
    assert (world.admin.list(), outcome().reason) == ([], reason)


def test_a_query_without_a_global_request_id_leaves_no_record(cloud, world):
    cloud.call(
        "GET", "/allocation_candidates?resources=VCPU:6", **{"openstack.request_id": "req-1"}
    )
    assert cloud.api.failures.flush(20)
    assert world.admin.list() == []


def test_a_storm_is_recorded_only_as_fast_as_the_budget_allows(cloud, world, monkeypatch, caplog):
    monkeypatch.setattr(failure_log, "_LEAST_COST_SECONDS", 3600)
    monkeypatch.setattr(failure_log, "MOST_WAITING", 5)
    for number in range(60):
        cloud.request_id = f"req-{number}"
        assert cloud.candidates("resources=VCPU:6") == []
    assert len(world.admin.list()) <= 1
    assert cloud.api.failures.flush(20)
    assert len(world.admin.list()) in (5, 6)
    assert "came too fast" in caplog.text


def test_a_ledger_that_cannot_be_written_fails_no_answer(cloud, outcome, monkeypatch, caplog):
    def write(_):
        raise Unavailable("it is read-only")

    with monkeypatch.context() as patch:
        patch.setattr(cloud.ledger, "write", write)
        assert cloud.candidates("resources=VCPU:6") == []
        with pytest.raises(NotFound):
            outcome()
    assert "cannot record why req-1 failed: it is read-only" in caplog.text
    cloud.candidates("resources=VCPU:6")
    assert outcome().cause == "no-capacity"
