"""Reports that arrive together share their statements, and each agent gets its own replies."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from reserver.model.messages.orders import Report
from reserver.worker.api.report_batches import ReportBatches
from tests.bench.boots.counts import counting
from tests.integration.cloud import until
from tests.world import flat


def report_of(world, host):
    return world.agents[host]._report_of(host, ())


def together(world, calls):
    """They all arrive while an earlier batch is being answered. Gives their futures."""
    batches = ReportBatches(world.upstream)
    with ThreadPoolExecutor(len(calls)) as pool, batches._answering:
        sent = [pool.submit(batches.report, *each) for each in calls]
        until(lambda: len(batches._waiting) == len(calls))
    return sent


def test_twenty_idle_agents_cost_as_many_reads_as_one_and_are_all_heard(make_world):
    world = make_world(flat(*[4] * 20))
    calls = [(host, [report_of(world, host)]) for host in world.agents]
    with counting() as alone:
        together(world, calls[:1])
    world.ms += 100_000
    assert {each.status for each in world.admin.host_list()} == {"silent"}
    with counting() as shared:
        replies = [each.result() for each in together(world, calls)]
    assert [(r.host, r.epoch) for (r,) in replies] == [(r.host, r.epoch) for _, (r,) in calls]
    assert {each.status for each in world.admin.host_list()} == {"up"}
    assert shared["reads"] <= alone["reads"] + 1


def test_a_clone_in_the_same_batch_does_not_get_the_reply_of_the_real_agent(make_world):
    world = make_world(flat(4))
    clone = Report("a", "old", identity="other", location="elsewhere")
    real, other = together(world, [("a", [report_of(world, "a")]), ("b", [clone])])
    assert (bool(real.result()[0].epoch), other.result()[0].epoch) == (True, None)


def test_a_report_that_cannot_be_handled_fails_alone(make_world):
    world = make_world(flat(4, 4))
    broken = Report(
        "b", None, guests=[None], identity=world.journals["b"].identity("b"), location="b"
    )
    good, bad = together(world, [("a", [report_of(world, "a")]), ("b", [broken])])
    assert good.result()[0].epoch
    with pytest.raises(AttributeError):
        bad.result()
