"""A real live move, with each process killed at each step."""

import pytest

from tests.integration.compute import live_kills


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with live_kills.running(tmp_path_factory.mktemp("cloud")) as site:
        yield site


@pytest.mark.parametrize("moment", live_kills.MOMENTS)
@pytest.mark.parametrize("victim", live_kills.VICTIMS)
def test_the_guest_runs_exactly_once_and_is_never_restarted(site, victim, moment):
    live_kills.move_and_kill(site, victim, moment)
