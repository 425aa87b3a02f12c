"""Turns the scheduler's settings into the filters and weighers to apply."""

import math
from collections.abc import Mapping, Sequence

from reserver.errors import BadInput
from reserver.scheduler.ranking.plugins import Plugin
from reserver.scheduler.ranking.weighers import BUILT_IN

STRATEGIES = ("spread", "pack")


class Strategy:
    def __init__(self, name: str, filters: Sequence[str], weighers: Mapping[str, float]) -> None:
        if name not in STRATEGIES:
            raise BadInput(f"strategy: expected {' or '.join(STRATEGIES)}, got {name!r}")
        for weigher, multiplier in weighers.items():
            _check(weigher, multiplier)
        multipliers = {each.name: getattr(each, name) for each in BUILT_IN.values()} | {**weighers}
        for each in BUILT_IN.values():
            if each.refines and multipliers[each.refines] <= 0 and each.name not in weighers:
                multipliers[each.name] = 0
        # Only their ratios matter, and sums of huge ones must not overflow.
        largest = max(map(abs, multipliers.values())) or 1
        self.multipliers = {each: value / largest for each, value in multipliers.items()}
        self.filters = [Plugin("filters", each) for each in dict.fromkeys(filters)]
        # Built-in names are found without a scan of the installed packages.
        self.weighers = [Plugin("weighers", each) for each in weighers if each not in BUILT_IN]


def _check(weigher: str, multiplier: float) -> None:
    lead = f"[scheduler] weighers: {weigher!r} needs a multiplier"
    if not isinstance(multiplier, int | float) or not math.isfinite(multiplier):
        raise BadInput(f"{lead} that is a finite number, got {multiplier!r}")
    if multiplier < 0 and weigher in BUILT_IN and not BUILT_IN[weigher].reversible:
        raise BadInput(f"{lead} of 0 or more, got {multiplier!r}")
