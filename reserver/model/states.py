"""The three state machines. Each table is the one source of its legal transitions."""

from collections.abc import Mapping

from automaton import exceptions, machines


class Machine:
    """An automaton machine, asked about records that keep their state in the ledger."""

    def __init__(self, name: str, table: Mapping[str, Mapping[str, str]]) -> None:
        self.name = name
        self.states = tuple(table)
        self.automaton = machines.FiniteMachine()
        for state, events in table.items():
            self.automaton.add_state(state, terminal=not events)
        for state, events in table.items():
            for event, end in events.items():
                self.automaton.add_transition(state, end, event)
        self.automaton.default_start_state = self.states[0]
        self.automaton.freeze()
        self._transitions = {(start, event): end for start, event, end in self.automaton}

    def after(self, state: str, event: str) -> str:
        try:
            return self._transitions[state, event]
        except KeyError:
            raise exceptions.NotFound(f"a {state} {self.name} cannot {event}") from None


RESERVATION = Machine(
    "reservation",
    {
        "pending": {"reserve": "reserved", "allocate": "committed", "revert": "reverting"},
        "reserved": {"offer": "confirming", "revert": "reverting"},
        "confirming": {"confirm": "confirmed", "retry": "reserved", "revert": "reverting"},
        "confirmed": {"commit": "committed", "revert": "reverting"},
        "committed": {},
        "reverting": {"finish": "reverted"},
        "reverted": {},
    },
)

CLAIM = Machine(
    "claim",
    {
        "held": {"offer": "offered", "drop": "dropped"},
        "offered": {"answer": "prepared", "drop": "dropping"},
        "prepared": {"start": "starting", "receive": "receiving", "drop": "dropping"},
        "starting": {"answer": "running", "stop": "stopping", "drop": "dropping"},
        # Its guest is the instance's own, whether that is switched on or off.
        "running": {"stop": "stopping", "send": "sending", "drop": "dropping"},
        "stopping": {"answer": "stopped", "start": "starting", "drop": "dropping"},
        "stopped": {"start": "starting", "drop": "dropping"},
        "sending": {"locate": "locating", "drop": "dropping"},
        "receiving": {"locate": "locating", "drop": "dropping"},
        "locating": {"answer": "located", "drop": "dropping"},
        "located": {"start": "starting", "drop": "dropping"},
        "dropping": {"answer": "dropped"},
        "dropped": {},
    },
)

_FOUND = {"answer": "running", "power off": "stopped", "pause": "paused", "crash": "starting"}
_ENDS = {"evict": "evicted", "release": "released"}


def _found_from(state: str) -> dict[str, str]:
    """A host may find a guest in any power state, whichever it had before."""
    return {event: end for event, end in _FOUND.items() if end != state}


# What an instance's hosts last answered. `InstanceRecord.desired_power` is what is asked of them.
INSTANCE = Machine(
    "instance",
    {
        "held": {"commit": "starting", "import": "running", "release": "released"},
        "starting": _found_from("starting") | {"move": "moving", "fail": "failed", **_ENDS},
        "running": _found_from("running") | {"move": "moving", **_ENDS},
        "stopped": _found_from("stopped") | {"move": "moving", **_ENDS},
        "paused": _found_from("paused") | {"move": "moving", **_ENDS},
        "moving": _found_from("starting") | {"return": "starting", **_ENDS},
        "evicted": {"commit": "starting", "release": "released"},
        "failed": {"release": "released"},
        "released": {"import": "running"},
    },
)

ENDED = ("committed", "reverted")
GOALS = ("reserved", "confirmed", "committed")
GIVEN_UP = ("dropping", "dropped")
# Of a claim between the commit of a live move and the decision on where its guest is.
MIGRATING = ("sending", "receiving", "locating", "located")
# Of a claim whose order is repeated by whoever finds it due, and not only by its flow.
AWAITING = ("starting", "sending", "locating", "dropping")
