import collections
import os
import subprocess
import sys

import pytest

from tests.faults.simulation.seeds import simulate

SEEDS, AT_A_TIME = 300, 50


@pytest.mark.parametrize("first", range(0, SEEDS, AT_A_TIME))
def test_the_promises_hold_in_a_storm_of_faults(first):
    seen = sum(map(simulate, range(first, first + AT_A_TIME)), collections.Counter())
    # A storm in which little happens would prove little.
    for kind in ("boot", "move", "resize"):
        assert seen[f"{kind} committed"] > 5
        assert seen[f"{kind} reverted"] > 2
    assert all(seen[each] for each in ("crash", "pause", "lose", "repeat", "fence", "restart"))
    assert seen["clone refused"] > 5
    assert seen["grow_disk"] > 5
    for each in ("granted", "capacity", "anti-affinity", "affinity", "migrations", "overtaken"):
        assert seen[f"nova {each}"] > 2
    for each in ("switch", "as_owner", "crash_guest", "adopted", "live-move committed"):
        assert seen[each] > 2
    assert seen["migration moved"]
    assert seen["migration before"] + seen["migration after"]
    for why in ("by the clock", "for a request", "for a booking", "and released"):
        assert seen[f"evicted {why}"]
    for each in ("accepted", "refused", "extended", "cancelled", "ended"):
        assert seen[f"booking {each}"]
    for each in ("earliest booking accepted", "maintenance accepted", "boot in a slot"):
        assert seen[each]
    assert all(seen[each] for each in ("lifetime changed", "restart committed", "head mark"))


def test_a_seed_replays_the_same_run_in_another_process():
    def run(hash_seed):
        command = [sys.executable, "-m", "tests.faults.simulation", "7", "5"]
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        return subprocess.run(command, env=environment, capture_output=True, check=True).stdout

    assert run("1") == run("2")
