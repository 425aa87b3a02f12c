"""An instance's state follows its hosts' answers. Its desired power is a separate matter."""

import pytest
from automaton.exceptions import NotFound

from reserver.model.rules import instances
from reserver.model.storage.records import InstanceRecord
from tests.world import flat, vcpu


def test_an_instance_passes_through_its_states_in_order(make_world):
    world, seen = make_world(flat(1, 1)), []
    world.workers[0].ledger.watchers.append(seen.append)
    world.client.boot(vcpu(name="web"))
    world.client.instance_move("web")
    world.client.instance_release("web")
    states = [each.record.state for each in seen if isinstance(each.record, InstanceRecord)]
    assert states == ["held", "starting", "running", "moving", "running", "released"]


def test_a_released_instance_cannot_be_started(make_world):
    world = make_world(flat(1))
    id = world.client.instance_release(world.client.boot(vcpu()).instances[0].id).id
    instance = world.ledger.read(lambda reader: reader.records(InstanceRecord, [id]))[id]
    with pytest.raises(NotFound, match="a released instance cannot answer"):
        instances.transition(instance, "answer")


def test_a_guest_is_ordered_into_its_instances_desired_power_state(make_world):
    world = make_world(flat(1))
    world.client.confirm(world.client.reserve(vcpu(key="k")).id)
    with world.sql() as db:
        db.execute("UPDATE instances SET desired_power = 'stopped'")
    world.client.commit("k")
    world.run(5 * world.settings.report_interval)
    assert world.guests("a") == ["stopped"]
    assert [order.state for order in world.sent] == ["prepared", "stopped"]
