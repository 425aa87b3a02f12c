"""A real live move, cut short once at each step. tests/infrastructure has every victim at each."""

import itertools

import pytest

from tests.integration.cloud import until
from tests.integration.compute import live_kills
from tests.integration.compute.live_kills import MOMENTS, VICTIMS, check_end, moves


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with live_kills.running(tmp_path_factory.mktemp("cloud")) as site:
        yield site


@pytest.mark.parametrize(("victim", "moment"), zip(itertools.cycle(VICTIMS), MOMENTS))
def test_the_guest_runs_exactly_once_and_is_never_restarted(site, victim, moment):
    live_kills.move_and_kill(site, victim, moment)


def test_a_cancel_leaves_the_guest_running_at_its_source(site):
    source, earlier = site.client.instance_show(site.instance).host, len(moves(site))
    with site.hosts[source].domain(site.instance) as domain:
        (id,) = site.client.instance_move(site.instance, live=True, wait=False).reservations
        until(lambda: domain.jobInfo()[0])
        domain.migrateSetMaxSpeed(1)
    until(lambda: "% of its memory was copied" in site.client.show(id).waiting.waits_for)
    site.client.cancel(id, reason="not now")
    move, host = check_end(site, earlier)
    assert (host, move.claims[0].error) == (source, "did not get the guest: not now")
