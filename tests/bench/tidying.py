"""`resilience` and `rebalance --consolidate` on the Alibaba fleet: python -m tests.bench tidying

It runs embedded, on a throwaway SQLite ledger.
"""

import json
import random
import tempfile
from pathlib import Path

from reserver.client import Client
from reserver.model import limits
from reserver.model.query import PlacementQuery
from reserver.model.specs.request import parse_request
from reserver.scheduler.scheduler import Scheduler
from reserver.scheduler.state.snapshot import Snapshot
from tests.bench import evacuation, meters, packing
from tests.bench.packing import DATA, GPU
from tests.bench.tables import TIMES, Target, table, target_table

FULL = 0.7  # of the fleet's GPUs


def measure(scale):
    if not DATA.is_dir():
        print("skipped: the Alibaba fleet needs ../shared/data")
        return None
    runs = [_run(strategy, scale.stream) for strategy in ("spread", "pack")]
    return {"runs": runs, "evacuation": evacuation.measure(*scale.evacuation)}


def _run(strategy, length):
    with tempfile.TemporaryDirectory() as folder:
        settings = Path(folder, "reserver.conf")
        settings.write_text(
            f"[DEFAULT]\nstate_path = {folder}\n[scheduler]\nstrategy = {strategy}\n"
        )
        with Client.from_config(settings) as client:
            requests = fill(client, length)
            resilience_seconds, losses = meters.timed(client.resilience)
            survivors = release_half(client, requests)
            before = _empty(client)
            plan_seconds, _ = meters.timed(lambda: client.rebalance(consolidate=True, plan=True))
            moves = client.rebalance(consolidate=True)
            moved = [each.instance for each in moves.moved]
            if moves.failed or len(set(moved)) < len(moved) or client.audit().findings:
                raise RuntimeError(f"the consolidation went wrong: {moves.failed[:1]}")
            return {
                "strategy": strategy,
                "instances": len(requests),
                "resilience_seconds": resilience_seconds,
                "fatal": sum(not each.survivable for each in losses),
                "unproved": sum(not each.exact for each in losses),
                "empty_before": before,
                "empty": _empty(client),
                "empty_afresh": empty_afresh(survivors),
                "moves": len(moved),
                "plan_seconds": plan_seconds,
            }


def fill(client, length):
    """Boot the published stream until the fleet is that full. Give the requests by instance id."""
    client.fleet_import(json.loads((DATA / "alibaba-fleet.json").read_text()))
    lines = (DATA / "alibaba-requests.jsonl").read_text().splitlines()[:length]
    wanted, booted = FULL * sum(each.capacity.get(GPU, 0) for each in client.host_list()), {}
    for first in range(0, len(lines), 50):
        chunk = [json.loads(each) for each in lines[first : first + 50]] if wanted > 0 else []
        for raw, result in zip(chunk, client.boot_many(chunk), strict=True):
            for instance in result.instances if result.state == "committed" else ():
                booted[instance.id] = parse_request(raw)
                wanted -= booted[instance.id].size().get(GPU, 0)
    return booted


def release_half(client, requests):
    released = random.Random(0).sample(list(requests), len(requests) // 2)
    for first in range(0, len(released), limits.BATCH):
        client.instance_release(released[first : first + limits.BATCH])
    return [requests[id] for id in requests if id not in released]


def empty_afresh(survivors):
    snapshot, fleet = Snapshot(), packing.alibaba_fleet()
    for host in fleet:
        snapshot.put(host, {})
    scheduler = Scheduler(snapshot, "pack")
    return len(fleet) - len({scheduler.place(PlacementQuery(each))[0].host for each in survivors})


def _empty(client):
    return sum(not any(each.used.values()) for each in client.host_list())


def targets(figures):
    found = figures.get("tidying")
    for run in found["runs"] if found else ():
        filled = f"filled by {run['strategy']}"
        ratio = run["resilience_seconds"] / found["evacuation"]["warm_seconds"]
        measure = f"resilience --by host, {filled}, against the plan for 1,000 moves"
        yield Target(measure, ratio, TIMES, "at most", 10, 10)
        share = 100 * run["empty"] / run["empty_afresh"]
        measure = f"empty hosts after --consolidate, {filled}, against placing afresh"
        yield Target(measure, share, "%", "at least", 95, 100)


def render(figures):
    found = figures["tidying"]
    names = {
        "instances at 70%": "{instances:,}",
        "resilience --by host, in seconds": "{resilience_seconds:.1f}",
        "losses that are not survivable": "{fatal:,}",
        "those of them that are not proved": "{unproved:,}",
        "empty hosts once half are released": "{empty_before:,}",
        "empty hosts after --consolidate": "{empty:,}",
        "empty hosts if the survivors are placed afresh with pack": "{empty_afresh:,}",
        "moves": "{moves:,}",
        "their plan, in seconds": "{plan_seconds:.1f}",
    }
    rows = [(name, *(text.format(**run) for run in found["runs"])) for name, text in names.items()]
    titles = ("measure", *(f"filled by {run['strategy']}" for run in found["runs"]))
    parts = target_table(list(targets(figures))), table("The Alibaba fleet", titles, rows)
    return "\n".join([figures["machine"] + "\n", *parts])
