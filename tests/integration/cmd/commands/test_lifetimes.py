"""Lifetimes, pre-emption and the queue on the command line."""

from tests.integration.cloud import until
from tests.integration.cmd.commands.test_bookings import GPUS, line_of


def test_an_evicted_instance_is_listed_and_starts_again_when_there_is_room(cli):
    cli(f"boot {GPUS} --name spot --preemptible --priority -1")
    urgent = cli.json("boot --resource VGPU=1 --name urgent --preemptible --at-end release")
    (victim,) = cli.json("instance list --state evicted")
    assert urgent["id"] in victim["reason"]
    assert " evicted gpu-01 yes " in line_of(cli("instance list").out, victim["id"])
    assert line_of(cli("top").out, "evicted") == "evicted 1 instance"
    assert "cannot start" in cli.error("instance start", victim["name"], status=3)
    cli("instance release urgent")
    assert cli.json("instance start", victim["name"])["state"] == "running"
    assert line_of(cli("instance show", victim["name"]).out, "preemptible") == "preemptible yes"

    cli(f"boot {GPUS} --name cheap --preemptible --at-end release")
    cli(f"boot {GPUS} --name firm")
    assert cli.json("instance show cheap-1")["state"] == "released"


def test_a_lifetime_is_extended_and_the_queue_says_when_a_request_starts(cli):
    cli("boot --resource VGPU=1 --name train --lifetime 1h")
    end = cli.json("instance extend train --lifetime 4.5h")["ends_at"]
    assert " in 4h " in cli("instance list").out
    queue = f"boot {GPUS} --lifetime 1h --queue-for 1d --no-wait --key"
    cli(queue, "second")
    cli(queue, "first", "--priority", 1)
    shown = until(lambda: "not known" not in (out := cli("show first").out) and out)
    assert line_of(shown, "position") == "position 1 in the queue"
    assert line_of(shown, "expected").startswith(f"expected start {end[:10]} {end[11:19]} UTC")
    assert "position 2" in cli("list --state pending").out
    assert line_of(cli("top").out, "queue").startswith("queue 2 requests; the first, first, has")

    cli("cancel first second")
    cli(f"booking create job {GPUS} --start +6h --for 1h")
    assert "cannot extend" in cli.error("instance extend train --lifetime 7h", status=3)
    assert "lifetime" in cli.error("boot --resource VCPU=1 --lifetime 0")
