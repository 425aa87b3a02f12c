"""The planner against a brute-force search, on small random fleets."""

import os
from collections import Counter
from types import SimpleNamespace

import pytest

from reserver import conf
from reserver.model.query import MovingInstance
from reserver.model.specs.request import Request
from reserver.model.storage import charges
from reserver.scheduler.scheduler import Scheduler
from reserver.worker.planning import plans
from reserver.worker.runtime.timeouts import Timeouts
from reserver.worker.scheduling.host_cache import HostCache
from reserver.worker.scheduling.selection_batch import SelectionBatch
from reserver.worker.scheduling.server_groups import ServerGroup
from tests.unit.scheduler.brute_force import flat
from tests.unit.worker.planning.brute_force import Case

FLEETS = int(os.environ.get("PLANNER_FLEETS", 2000))
TIMEOUTS = Timeouts.of(conf.defaults())


def nested(taken):
    found = {}
    for (path, resource), amount in taken:
        found.setdefault(path, {})[resource] = amount
    return found


def planned(case):
    """With no ledger, since thousands of them would take minutes to fill."""
    cache, groups, instances = HostCache(None), {}, []
    for host in case.hosts.values():
        cache.snapshot.put(host, {})
    for number, guest in enumerate(case.guests):
        spec, domain = guest.request, None
        cache.snapshot.charge(guest.host, nested(guest.taken))
        if spec.group:
            id, domain = charges.group_id(spec), case.hosts[guest.host].domain(spec.group.domain)
            members = groups.setdefault(id, ServerGroup(id, None, {})).members
            members[domain] = members.get(domain, 0) + 1
        instances.append(MovingInstance(str(number), spec, guest.host, nested(guest.taken), domain))
    ledger = SimpleNamespace(read=None)
    batch = SelectionBatch(Scheduler(cache.snapshot), cache, ledger, TIMEOUTS, groups, {}, {})
    asked = [instances[number] for number in case.asked]
    others = SimpleNamespace(
        on=lambda on: [i for i in instances if i.host in on and i not in asked]
    )
    ask = plans.Ask(Request(), case.leaving, case.shuffle, case.ignore_group)
    return plans.for_instances(asked, ask, others, batch)


def check_each_step(case, jobs):
    state = case.guests
    for job in jobs:
        numbers, hosts = list(map(int, job.plans)), [each.host for each in job.plans.values()]
        breaks = any(each.ignores_group for each in job.plans.values())
        assert case.ignore_group or not breaks
        assert all(state[n] == case.guests[n] for n in numbers), "it moves twice"
        taken = [frozenset(flat(each.allocations).items()) for each in job.plans.values()]
        reached = case.after_step(state, numbers, hosts, breaks)
        (state,) = (each for each in reached if [each[n].taken for n in numbers] == taken)


def check_any_overlap(case, jobs):
    """At worst, only what a job waits for has ended, and all that could begin has begun."""
    before = []
    for job in jobs:
        before.append({*job.after}.union(*(before[each] for each in job.after)))
    room = sum((flat(each.capacity()) for each in case.hosts.values()), Counter())
    for guest in case.guests:
        room.subtract(dict(guest.taken))
    for ended in before:
        left = room.copy()
        for number, job in enumerate(jobs):
            for id, plan in job.plans.items() if before[number] <= ended else ():
                left.subtract(flat(plan.allocations))
                left.update(dict(case.guests[int(id)].taken) if number in ended else {})
        assert min(left.values()) >= 0


@pytest.mark.parametrize("first", range(0, FLEETS, 250))
def test_the_planner_moves_as_many_as_any_plan_can(first):
    seen = Counter()
    for seed in range(first, first + 250):
        case = Case(seed)
        plan = planned(case)
        check_each_step(case, plan.jobs)
        check_any_overlap(case, plan.jobs)
        moved = [int(id) for job in plan.jobs if not job.is_shuffle for id in job.plans]
        shuffled = sum(len(job.plans) for job in plan.jobs if job.is_shuffle)
        assert sorted([*moved, *map(int, plan.failed)]) == case.asked, seed
        most, fewest = case.best()
        assert len(moved) == most, seed
        # It would rather move others than break a policy.
        assert shuffled == fewest or case.ignore_group, seed
        seen.update(shuffled=bool(shuffled), waits=any(job.after for job in plan.jobs))
        seen.update(proved=any("No plan moves more" in each for each in plan.failed.values()))
    assert min(seen.values()) > 0, seen
