"""Timelines, trees and use bars."""

import io
import sys

import msgspec
import pytest

from reserver.cmd.output import charts
from reserver.cmd.output.terminal import TextOutput
from reserver.model.messages.results import Event, Reservation
from tests.integration.cmd.conftest import ETC


def test_a_timeline_gives_each_state_its_time(cli):
    booted = msgspec.convert(cli.json("boot --resource VCPU=1 --key web"), Reservation)
    assert "confirming" in cli("show web").out.partition("Timeline")[2].partition("History")[0]
    times = [
        ("00:00.000", "pending"),
        ("00:00.020", "reserved"),
        ("01:00.000", "reserved"),
        ("02:30.020", "confirming"),
        ("03:20.000", "committed"),
        ("59:00.000", "committed"),
    ]
    history = [Event(f"2027-01-04T10:{at}Z", state, "w", "") for at, state in times]
    out = TextOutput(io.StringIO())
    charts.timeline(out, msgspec.structs.replace(booted, history=history))
    assert [line.split() for line in out.text().splitlines()[2:]] == [
        ["pending", "+0ms", "20ms", "#" + "." * 37],
        ["reserved", "+20ms", "2m30s", "#" * 28 + "." * 10],
        ["confirming", "+2m30s", "50.0s", "." * 28 + "#" * 9 + "."],
        ["committed", "+3m20s", "-", "." * 37 + "|"],
    ]
    cli("reserve --resource VCPU=1 --key held")
    assert "so far" in cli("show held").out


def test_a_timeline_continues_until_the_host_answers(cli, stuck):
    last = cli("show web").out.partition("\n\nHistory")[0].splitlines()[-1]
    assert last.split()[0] == "stuck"
    assert "so far" in last


@pytest.mark.parametrize(
    ("used", "capacity", "drawn"),
    [
        (0, 0, "....   0%"),
        (1, 1000, "#...   1%"),
        (999, 1000, "###.  99%"),
        (8, 8, "#### 100%"),
        (1, 0, "#### over"),
    ],
)
def test_rounding_never_makes_a_bar_look_empty_or_full(used, capacity, drawn):
    assert charts.usage_bar(TextOutput(io.StringIO()), used, capacity, 4) == drawn


def test_a_host_is_drawn_as_a_tree_in_any_encoding(cli):
    cli("boot --file", ETC / "request.json")
    plain = cli("host show gpu-01").out
    assert "  |  |        VCPU       ##........  25%  8/32" in plain
    assert "  |  `- gpu1  VGPU       ########## 100%  1/1" in plain
    assert "  │  └─ gpu1  VGPU       ■■■■■■■■■■ 100%" in cli.on_terminal(80, "host show gpu-01")
    sys.stdout.reconfigure(encoding="latin-1")
    for words in ("host show gpu-01", "show trainer", "instance show trainer", "top --once"):
        assert cli.on_terminal(80, words).isascii()
