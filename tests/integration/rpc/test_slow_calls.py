"""Calls whose answer is slow or lost."""

import contextlib
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from reserver.rpc import callers
from reserver.rpc.bus import Bus, Unanswered
from tests import services


def test_a_slow_call_is_repeated_only_after_silence():
    """Both calls run at once, as only the real timeout leaves room for a late heartbeat."""
    calls, over = {"slow": [], "lost": []}, threading.Event()

    def audit(context, name):
        calls[name].append("answered")
        if name == "slow":
            time.sleep(callers._ANSWER_SECONDS + 1)  # longer than a caller waits for a heartbeat
        return "done"

    with services.virtual_hosts() as (url,), contextlib.closing(Bus(url, ())) as bus:
        server = bus.serve(callers.WORKERS, "worker", types.SimpleNamespace(audit=audit), 4)
        dispatch = server.dispatcher.dispatch

        def lose_one(incoming):
            """Like a worker that is killed, take the call and say no more."""
            if incoming.message["args"]["name"] != "lost" or calls["lost"]:
                return dispatch(incoming)
            calls["lost"].append("lost")
            return over.wait(60)

        def call(name):
            return callers.BusChannel(bus).call({}, "audit", {"name": name})

        server.dispatcher.dispatch = lose_one
        try:
            with ThreadPoolExecutor(2) as pool:
                assert list(pool.map(call, calls)) == ["done", "done"]
        finally:
            over.set()
            server.stop()
            server.wait()
    assert calls == {"slow": ["answered"], "lost": ["lost", "answered"]}


@pytest.mark.parametrize(("others_answered", "tries"), [(False, 2), (True, 4)])
def test_a_call_is_tried_more_often_if_others_are_answered_meanwhile(others_answered, tries):
    """As when a new client's first burst finds the workers busy."""
    sent = []

    def call(topic, server, context, method, *_):
        if method == "boot":
            sent.append(method)
            if others_answered:
                caller.call({}, "show", {})
            raise Unanswered("no answer")

    caller = callers.BusChannel(types.SimpleNamespace(call=call))
    with pytest.raises(Unanswered, match="may still run"):
        caller.call({}, "boot", {})
    assert len(sent) == tries
