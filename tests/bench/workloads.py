"""The fleets and requests that Reserver and Placement are both given, and how much is run."""

import dataclasses
from collections.abc import Callable

FLAT_REQUEST = {"resources": {"VCPU": 2, "MEMORY_MB": 4096, "DISK_GB": 20}}
TREE_REQUEST = {
    "resources": {"DISK_GB": 20},
    "parts": {
        "cpu": {"resources": {"VCPU": 2, "MEMORY_MB": 4096}},
        "gpu": {"resources": {"VGPU": 1}},
    },
    "same_subtree": [["cpu", "gpu"]],
}


def flat_host(number):
    """Room for 64 of FLAT_REQUEST."""
    return {
        "name": f"host-{number:06}",
        "rack": f"rack-{number // 20}",
        "inventory": {"VCPU": 128, "MEMORY_MB": 524288, "DISK_GB": 4000},
    }


def tree_host(number):
    """Two NUMA nodes with two GPUs each. Room for 64 of TREE_REQUEST."""
    gpus = [{"name": f"gpu{n}", "inventory": {"VGPU": 16}} for n in range(2)]
    node = {"inventory": {"VCPU": 64, "MEMORY_MB": 262144}, "children": gpus}
    return flat_host(number) | {
        "inventory": {"DISK_GB": 4000},
        "children": [{"name": f"numa{n}", **node} for n in range(2)],
    }


@dataclasses.dataclass(frozen=True)
class Workload:
    size: int
    kind: str
    host: Callable[[int], dict]
    request: dict

    @property
    def label(self):
        return f"{self.size:,} {self.kind}"

    def hosts(self):
        return [self.host(number) for number in range(self.size)]


@dataclasses.dataclass(frozen=True)
class Scale:
    small: int = 1000  # hosts
    large: int = 10_000
    huge: int = 100_000
    live: int = 200_000  # instances
    gang: int = 1000
    warm_up: int = 600  # boots
    load_seconds: float = 6
    placement_seconds: float = 20
    pool: int = 400  # hosts for each race
    # Threads, the seconds for which they boot, and how many of those the ledger stalls.
    callers: tuple = ((50, 4, 0), (107, 5, 0), (320, 10, 0), (320, 16, 9))
    busy: int = 2000  # hosts, beside large calls and with an agent each
    full: int = 240  # further hosts, for which requests queue
    moves: int = 1500
    imported: int = 5000
    queues: tuple[int, int, int] = (10_000, 1100, 40)  # alike, different, and gangs
    group: int = 4000
    endurance: int = 500_000  # boots, each with its release
    shuffles: int = 10
    command_runs: int = 7
    stream: int | None = None  # how many of the Alibaba requests
    evacuation: tuple[int, int] = (5000, 1000)  # hosts and moves

    def workloads(self):
        return {
            "flat": Workload(self.small, "flat hosts", flat_host, FLAT_REQUEST),
            "trees": Workload(self.small, "hosts with trees", tree_host, TREE_REQUEST),
            "large": Workload(self.large, "flat hosts", flat_host, FLAT_REQUEST),
        }

    def large_trees(self):
        """The workload with the largest answers, which is run for the sake of memory."""
        return Workload(self.large, "hosts with trees", tree_host, TREE_REQUEST)


QUICK = Scale(
    small=30,
    large=100,
    huge=600,
    live=2000,
    warm_up=40,
    load_seconds=0.6,
    placement_seconds=1,
    pool=20,
    callers=((2, 0.3, 0), (6, 0.3, 0), (6, 0.6, 0.3)),
    gang=100,
    busy=60,
    full=5,
    moves=100,
    imported=100,
    queues=(100, 20, 3),
    group=100,
    endurance=1000,
    shuffles=1,
    command_runs=1,
    stream=100,
    evacuation=(50, 20),
)
