import pytest
from msgspec.structs import replace

from tests.world import flat, vcpu

SPOILT = {
    "none": lambda answers: [],
    "fewer": lambda answers: answers[:1],
    "more": lambda answers: answers * 2,
    "swapped": lambda answers: answers[::-1],
    "another claim": lambda answers: [replace(each, claim="other") for each in answers],
    "another version": lambda answers: [replace(each, version=99) for each in answers],
}


@pytest.mark.parametrize("spoil", SPOILT.values(), ids=SPOILT)
def test_answers_that_do_not_match_their_orders_are_no_answer(make_world, spoil, caplog):
    world = make_world(flat(2))
    agent = world.agents["a"]
    agent.execute = lambda orders, execute=agent.execute: spoil(execute(orders))
    boot = world.client.boot(vcpu(count=2), wait=False)
    world.run(5)
    assert world.client.show(boot.id).state == "confirming"
    assert "the agent's answers do not match the orders that it was sent" in caplog.text

    del agent.execute
    world.run(30)
    assert world.client.show(boot.id).state == "committed"
    assert world.settled()
