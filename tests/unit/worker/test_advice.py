"""Results and messages say what is true, and their advice is what would help."""

import pytest

from reserver.errors import BadInput
from tests.world import flat, vcpu


@pytest.fixture
def world(make_world):
    return make_world(flat(8, 8))


def test_an_instance_has_its_hosts_status_and_keeps_its_state(world):
    def seen():
        instance = world.admin.instance_show("web")
        assert world.admin.show("web").instances == (instance,)
        assert instance.host_status == world.admin.host_show("a").status
        return instance.state, instance.host_status

    assert world.client.boot(vcpu(name="web", host="a")).instances[0].host_status == "up"
    assert seen() == ("running", "up")
    world.power_off("a")
    world.run(70)
    assert seen() == ("running", "silent")
    world.client.host_disable("a")
    assert seen() == ("running", "disabled")
    world.client.host_fence("a")
    assert seen() == ("running", "fenced")


def test_a_slow_flow_does_not_take_its_host_for_silent(make_world):
    world = make_world(flat(8), service_down_time=5, report_interval=1)
    hold = world.client.reserve(vcpu())
    world.deaf.add("a")
    world.client.confirm(hold.id, wait=False)
    world.run(8)
    world.deaf.clear()
    assert world.client.confirm(hold.id).instances[0].host_status == "up"


def test_a_host_is_not_called_evacuated_while_it_has_its_guests(make_world):
    world = make_world(flat(8))
    world.client.boot(vcpu())
    assert not world.client.evacuate("a").moved
    assert world.admin.host_show("a").reason == "an operator disabled it in order to evacuate it"


@pytest.mark.parametrize("seconds", [16, 50])
@pytest.mark.parametrize("order", ["prepare", "start", "drop"])
def test_with_a_dead_agent_the_advice_is_about_the_agent(world, order, seconds):
    world.client.reserve(vcpu(key="k", host="a"))
    if order != "prepare":
        world.client.confirm("k")
    world.power_off("a")
    (world.client.cancel if order == "drop" else world.client.commit)("k", wait=False)
    world.run(seconds)
    waiting = world.admin.show("k").waiting
    assert waiting.help == "reserver host show a"
    assert "start reserver-compute on a" in waiting.next
    assert "`reserver host fence a`" in waiting.next


def test_retry_is_advised_where_the_agent_refused(world):
    id = world.client.boot(vcpu(key="k", host="a")).id
    world.hypervisor.broken.add(("a", "drop"))
    world.client.instance_release("k")
    for _ in range(2):
        assert world.admin.show("k").waiting.help == f"reserver retry {id}"
        world.run(40)


def test_with_no_worker_the_advice_needs_none(world):
    world.client.reserve(vcpu(key="k", ttl=5))
    world.workers[0].kill()
    world.run(10)
    assert world.admin.show("k").waiting.help == "reserver status"


def test_for_a_missing_disk_the_advice_is_not_to_retry(world):
    id = world.client.boot(vcpu(key="k")).instances[0].id
    backup = world.back_up()
    world.client.instance_release("k")
    world.restore(backup)
    world.run(30)
    waiting = world.client.retry("k").waiting
    assert "is missing" in waiting.last_error
    assert waiting.help == f"reserver instance release {id}"
    assert "put the disk back" in waiting.next


def test_for_room_that_is_taken_the_advice_is_to_move(world):
    id = world.client.boot(vcpu(6, key="k", host="a")).instances[0].id
    backup = world.back_up()
    world.client.instance_move("k")
    world.client.boot(vcpu(6, host="a"))
    world.restore(backup)
    world.hypervisor.wipe("b")
    world.run(30)
    assert world.client.retry("k").waiting.help == f"reserver instance move {id}"


@pytest.mark.parametrize("disabled", [False, True])
def test_a_rejection_for_one_host_names_no_other(make_world, disabled):
    world = make_world(
        [{"name": name, "inventory": {"VCPU": n}} for name, n in (("small", 2), ("large", 8))]
    )
    world.client.boot(vcpu(4, name="web"))
    if disabled:
        world.client.host_disable("small")
    explained = world.client.explain(vcpu(4, host="small"))
    assert explained.nearest != "large"
    for reason in (explained.reason, world.client.boot(vcpu(4, host="small")).reason):
        assert "small" in reason
        assert "large" not in reason


def test_a_long_time_is_not_given_in_seconds_alone(world):
    with pytest.raises(BadInput, match=r"ttl: .*at most 30 days .*got 120 days"):
        world.client.reserve(vcpu(ttl=120 * 86400))
    world.client.reserve(vcpu(key="k", ttl=86400))
    assert world.client.extend("k", 7200).history[-1].detail == "it now expires in 2 hours"


def test_a_fault_of_the_worker_blames_no_host_and_is_logged(world, monkeypatch, caplog):
    monkeypatch.setattr(world.workers[0].runner.selector._scheduler, "place", lambda _: 1 / 0)
    result = world.client.boot(vcpu())
    assert result.cause == "refused"
    assert result.reason.startswith("an internal error in Reserver, not a host's refusal")
    assert "ZeroDivisionError: division by zero" in result.reason
    assert "Traceback" in caplog.text
    assert result.id in caplog.text


def test_a_cancellation_names_who_asked(world):
    world.client.reserve(vcpu(key="k", project="p"))
    reply = world.workers[0].call({"operator": "ada@desk"}, "cancel", {"id": "k"})
    assert reply["reason"] == "ada@desk cancelled it"


def test_a_move_counts_as_made_though_its_instance_was_resized_meanwhile(world):
    world.client.boot(vcpu(name="web", host="a"))
    resized = []

    def resize_once(*_):
        if not resized:
            world.run(1)
            resized.append(world.client.instance_resize("web", {"VCPU": 2}))

    result = world.client.evacuate("a", progress=resize_once)
    assert ([each.to for each in result.moved], result.failed) == (["b"], ())


def test_nobody_is_told_to_fence_a_host_that_answers(world):
    world.client.boot(vcpu(name="web", host="a"))
    world.hypervisor.broken.update({("b", "start"), ("b", "drop")})
    (id,) = world.client.instance_move("web", wait=False).reservations
    world.run(40)
    waiting = world.admin.show(id).waiting
    assert "The instance is down" in waiting.waits_for
    assert (waiting.last_error, waiting.help) == ("b: drop is broken", f"reserver retry {id}")
    assert "fix what the last error names" in waiting.next


def test_a_silent_host_says_what_to_do_until_it_is_fenced(world):
    world.power_off("a")
    world.run(70)
    assert "start reserver-compute there, or fence" in world.admin.host_show("a").reason
    assert "start reserver-compute" not in world.client.host_fence("a").reason


def test_releasing_an_external_instance_does_not_claim_to_delete_its_guest(world):
    id = "5a3c1e00-0000-4000-8000-000000000201"
    external = {"id": id, "project": "p", "allocations": {"a": {"VCPU": 4}}}
    world.client.fleet_import({"hosts": flat(8), "instances": [external]})
    assert "deleted no guest" in world.client.instance_release(id).reason


def test_a_call_that_fails_at_once_counts_as_no_answer(world, monkeypatch):
    world.client.boot(vcpu(key="k", host="a"))
    world.power_off("a")
    world.run(1)
    monkeypatch.setattr(world, "send", lambda route, orders, reply: reply("it has no queue"))
    world.client.instance_release("k")
    waiting = world.admin.show("k").waiting
    assert waiting.last_error == "a: no answer: it has no queue"
    assert waiting.help == "reserver host show a"
