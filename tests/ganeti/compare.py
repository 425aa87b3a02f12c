"""Compares the allocator with hail on random clusters: python -m tests.ganeti.compare FIRST END."""

import bisect
import collections
import sys
from typing import NamedTuple

from tests.ganeti import checker, clusters, programs


class Outcome(NamedTuple):
    message: dict
    answer: dict
    ours: int
    hails: int


def compare(seed):
    """Raise `checker.Broken` if our answer breaks a rule."""
    message, options = clusters.random_case(seed)
    if message["request"]["type"] == "multi-allocate" and seed // len(clusters.KINDS) % 2:
        _keep_what_hail_places(message, options)
    answer = programs.ours(message, *options)
    hails = checker.accepted(message, programs.hail(message, *options))
    return Outcome(message, answer, checker.check(message, answer, options), hails)


def _keep_what_hail_places(message, options):
    """hail refuses a batch whole, so the hardest one to match is the longest that it accepts."""
    asked = message["request"]["instances"]
    longer = [each | {"name": f"{each['name']}-{n}"} for n in range(3) for each in asked]

    def is_refused(count):
        message["request"]["instances"] = longer[:count]
        return not programs.hail(message, *options)["success"]

    fitting = bisect.bisect_left(range(1, len(longer) + 1), True, key=is_refused)
    message["request"]["instances"] = longer[: max(1, fitting)]


def main(first, end):
    totals, answers, problems = collections.defaultdict(collections.Counter), {}, []
    for seed in range(first, end):
        try:
            message, answer, ours, hails = compare(seed)
        except checker.Broken as error:
            problems.append(f"seed {seed}: broke a rule: {error}")
            continue
        answers[seed] = message, answer
        totals[clusters.KINDS[seed % len(clusters.KINDS)]].update(
            clusters=1, ours=ours, hail=hails, more=int(ours > hails), fewer=int(ours < hails)
        )
        if ours < hails:
            problems.append(f"seed {seed}: {ours} instances against hail's {hails}")
    found = zip(answers, programs.complaints(list(answers.values())), strict=True)
    problems += [f"seed {seed}: {complaint}" for seed, complaint in found if complaint]
    columns = ("clusters", "ours", "hail", "more", "fewer")
    print(f"{'request':20}", *(f"{each:>9}" for each in columns))
    for kind, counts in totals.items():
        print(f"{kind:20}", *(f"{counts[each]:9,}" for each in columns))
    return "\n".join(problems) or None


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
