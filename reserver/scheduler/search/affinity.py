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
