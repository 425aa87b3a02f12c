"""Finds the domain that holds the most instances of a request whose group has affinity."""

import numpy as np

from reserver.model.specs.request import Domain
from reserver.scheduler.ranking.scores import OUT
from reserver.scheduler.search.attempt import Attempt


def try_other_domains(attempt: Attempt, kind: Domain) -> None:
    """The best host's domain had too little room, so try them all and keep the best."""
    query = attempt.query
    best = attempt.take_back()
    scores = attempt.scores().values
    rows = np.flatnonzero(scores > OUT)
    domains = attempt.snapshot.domains(kind)
    room = np.zeros(domains.max() + 1, np.int64)
    for hosts in attempt.ranking.table.batches(rows):
        np.add.at(room, domains[hosts.rows], np.minimum(hosts.most_instances(), query.count))
    room = np.minimum(room, query.count)
    for resource in attempt.snapshot.pools.slots.keys() & (size := attempt.ranking.shape.size):
        # A domain's hosts together take no more than their pools have.
        slots = attempt.snapshot.pool_slots(resource)[rows]
        times = np.minimum(attempt.snapshot.pools.times(size[resource]), query.count)
        domain_of, slot_of = np.divmod(np.unique(domains[rows] * len(times) + slots), len(times))
        in_pools = np.zeros_like(room)
        np.add.at(in_pools, domain_of, times[slot_of])
        room = np.minimum(room, in_pools)
    top = np.full(len(room), OUT, scores.dtype)
    np.maximum.at(top, domains[rows], scores[rows])

    for domain in np.lexsort((-top, -room)).tolist():
        worthwhile = max(query.least, len(best) + 1)
        if room[domain] < worthwhile:
            break
        if kind == "host" and not attempt.solve(domain, worthwhile):
            continue
        attempt.fill(within=domains == domain)
        best = max(best, attempt.take_back(), key=len)
    attempt.keep(best)
