"""A few short sequences. `make compare-placement` runs many."""

import pytest

from tests import services
from tests.placement.conformance import calls, corners, sequences
from tests.placement.conformance.pair import Difference


@pytest.fixture(scope="module")
def pair():
    with sequences.both() as running:
        yield running


def test_random_sequences_are_answered_as_placement_answers_them(pair):
    pair.counts.clear()
    seeds = 7, 28, 38, 39  # each ends by calling every route in the microversion of its number
    for seed in seeds:
        sequences.run(pair, seed, steps=60)
    assert not sequences.not_reached(pair.counts, sequences.MAIN_PATHS)
    assert not sequences.not_tried(pair, seeds)


@pytest.mark.parametrize("make_calls", corners.ALL)
def test_rare_calls_are_answered_as_placement_answers_them(pair, make_calls):
    pair.empty()
    try:
        make_calls(pair)
    except Difference as error:
        pytest.fail(f"{pair.sent[-1]}\n{error}")
    assert not sequences.drift(pair.ledger_url)


@pytest.mark.parametrize(
    "call",
    [
        calls.Call("POST", "/resource_providers", {"name": "a\0b"}),
        calls.Call("PUT", "/traits/CUSTOM_A%0A"),
        calls.Call("PUT", "/resource_classes/CUSTOM_A%0A"),
        calls.Call("POST", "/allocations", {corners.SERVER + "\n": corners.claim(1)}, 27),
        calls.Call("GET", "/allocation_candidates?resources=VCPU:1&resources_a%0A=VCPU:1"),
    ],
    ids=["provider", "trait", "class", "consumer", "suffix"],
)
def test_we_refuse_a_nul_or_a_final_line_end_in_a_name(pair, call):
    """Placement takes them, and could then not be emptied, so only we are called."""
    pair.empty()
    corners.host(pair)
    assert calls.send(pair.url, call).status == 400


@pytest.mark.parametrize("name", ["the reserved amount is ignored", "traits are not stored"])
def test_a_planted_fault_is_caught_and_reported_with_its_seed_and_calls(pair, name):
    report = sequences.catch(pair, sequences.FAULTS[name], range(10), steps=0)
    assert "POST /resource_providers 1.39" in report
    assert "differs after that call" in report


def test_drift_in_the_ledger_is_caught(pair):
    """No answer shows this counter, so only the audit can find it."""
    with services.engine(pair.ledger_url).connect() as db:
        db.exec_driver_sql("INSERT INTO counters VALUES ('planted', 'VCPU', 1, 1)")
        try:
            with pytest.raises(Difference, match="counter-drift"):
                sequences.run(pair, seed=0, steps=0)
        finally:
            db.exec_driver_sql("DELETE FROM counters WHERE scope = 'planted'")
