"""The gate through which every order passes."""

import pytest

from reserver.model.rules import outbox, quarantine
from tests.world import flat, vcpu


@pytest.fixture
def moved(make_world):
    """An instance with the dropped claim that it left, and the running one that it has."""
    world = make_world(flat(1, 1))
    id = world.client.boot(vcpu()).instances[0].id
    world.client.instance_move(id)
    return world.ledger.read(lambda reader: reader.unit_of([id]))


def ordered(unit):
    return [order.state for order in outbox.issue(unit, unit.all_claims())]


def test_quarantine_holds_back_all_but_the_drop_of_a_claim_whose_room_is_free(moved):
    assert ordered(moved) == ["dropped", "running"]
    for claim in moved.all_claims():
        quarantine.enter(claim)
    assert ordered(moved) == ["dropped"]


def test_one_claim_in_quarantine_holds_back_the_instances_others(moved):
    old, new = moved.all_claims()
    old.state, new.due_at = "stopped", 0
    quarantine.enter(old)
    assert ordered(moved) == []
    assert outbox.take_due(moved, 1, 1000) == set()
