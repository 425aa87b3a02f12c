"""Bookings and maintenance windows, and how the calendar, the hosts and `top` show them."""

import csv

from tests.integration.cmd.conftest import ESCAPED, HOSTILE

GPUS = "--resource VGPU=1 --count 4"


def line_of(text, first_word):
    return next(" ".join(s.split()) for s in text.splitlines() if s.split()[:1] == [first_word])


def test_a_refused_booking_exits_3_and_the_earliest_window_follows_the_first(cli):
    first = cli.json(f"booking create train {GPUS} --project vision --start +1h --for 2d")
    assert (first["state"], first["project"], first["slots"]) == ("upcoming", "vision", 4)
    refused = cli(f"booking create more {GPUS} --start +1d --end +26h", status=3).out
    assert first["end"] in line_of(refused, "reason")
    assert (
        cli.json(f"booking create next {GPUS} --start earliest --for 1d")["start"] == first["end"]
    )
    assert [each["name"] for each in cli.json("booking list --state refused")] == ["more"]
    assert [each["name"] for each in cli.json("booking list --project vision")] == ["train"]
    assert "cannot extend" in cli.error("booking extend train --project vision --end +3d", status=3)
    assert "nothing to cancel" in cli("booking cancel more").err
    assert max(map(len, cli.on_terminal(80, "booking list").splitlines())) <= 80

    chart = cli("calendar").out
    assert line_of(chart, "train") == "train " + "#" * 17 + "." * 39
    assert line_of(chart, "VGPU") == "VGPU " + "0" * 25 + "*" * 31
    assert len(cli.json("calendar --from +1d --to +2d")["bookings"]) == 1


def test_an_instance_takes_a_slot_and_follows_its_booking(cli):
    cli("booking create class --resource VCPU=2 --count 20 --start now --for 3h")
    cli("boot --booking class --name pupil")
    assert line_of(cli("booking show class").out, "slots") == "slots 20, with 1 in use"
    end = cli.json("booking extend class --end +5h")["end"]
    shown = cli("instance show pupil").out
    assert line_of(shown, "booking") == "booking class"
    assert line_of(shown, "ends").startswith(f"ends {end[:10]} {end[11:19]} UTC")
    assert cli.json("booking cancel class")["state"] == "cancelled"
    assert cli.json("instance show pupil")["state"] == "evicted"


def test_bad_windows_are_refused_by_name(cli):
    create = "booking create job --resource VCPU=1"
    for flags, named in {
        "--start +1h": "--end --for",
        "--start +1h --end +2h --for 1h": "not allowed with",
        "--start +2h --end +1h": "end: ",
        "--start monday --for 1h": "start: ",
        "--start now --for 1week": "--for",
        "--start now --for 1h --preemptible": "--preemptible",
    }.items():
        assert named in cli.error(f"{create} {flags}")
    assert "hosts: " in cli.error("maintenance create fw --start now --for 1h")
    assert "r9" in cli.error(
        "maintenance create fw --start now --for 1h --rack r1 --rack r9", status=1
    )
    assert cli.json("booking list") == cli.json("maintenance list") == []


def test_a_name_stays_text(cli):
    cli("booking create --resource VCPU=1 --start +1h --for 1h", HOSTILE)
    cli("maintenance create --rack r1 --start now --for 1h", HOSTILE)
    for command in ("booking list", "maintenance list", "calendar"):
        out = cli(command).out
        assert ESCAPED in out
        assert "\x1b" not in out
    assert "\x1b" not in cli("host show node-01").out
    assert [*csv.reader(cli("booking list -f csv").out.splitlines())][1][0] == f"'{ESCAPED}"


def test_hosts_say_that_they_are_emptied_for_maintenance_or_in_it(cli):
    cli("maintenance create later node-01 node-02 --start +1d --for 1h")
    soon = cli.json("maintenance create soon --start +10m --for 1h --rack r2 --rack r3")
    assert soon["hosts"] == ["gpu-01", "node-02", "node-03"]
    now = cli.json("maintenance create now --start now --for 1h node-03")
    listed = cli("host list").out
    assert " up az1 " in line_of(listed, "node-01")
    assert " up (emptying) " in line_of(listed, "node-02")
    assert " up (maintenance) " in line_of(listed, "node-03")
    assert f"in the maintenance 'now' until {now['end']}" in cli("host show node-03").out
    assert cli.json("maintenance cancel soon")["state"] == "cancelled"
    host = cli.json("host show node-02")
    assert (host["maintenance"], host["reason"]) == (None, None)
    assert (
        cli("host set node-01 --zone az2 -f csv")
        .out.partition("\n")[0]
        .endswith(",uuid,warnings,maintenance")
    )


def test_what_is_stuck_or_degraded_is_named_and_top_points_to_it(cli):
    assert "Queue and calendar" not in cli("top").out
    cli("boot --resource VGPU=1 --name model")
    cli("booking create job --resource VGPU=1 --start +1d --for 1h")
    for out in (
        cli("maintenance create fw gpu-01 --start now --for 1h").out,
        cli("maintenance list").out,
    ):
        assert " model No host fits" in line_of(out.partition("Still on")[2], "fw")
    cli("host disable gpu-01")
    top = cli("top").out
    assert line_of(top, "maintenance") == "maintenance 1 stuck; see reserver maintenance list"
    assert line_of(top, "bookings").startswith("bookings 1 degraded; see reserver booking list")
