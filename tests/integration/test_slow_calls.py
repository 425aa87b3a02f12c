"""Calls whose answer is slow or lost."""

import contextlib
import threading
import time
import types

import pytest

from reserver.rpc import callers
from reserver.rpc.bus import Bus
from tests import services


@pytest.mark.parametrize("first_is_lost", [False, True])
def test_a_slow_call_is_repeated_only_after_silence(monkeypatch, first_is_lost):
    monkeypatch.setattr(callers, "_ANSWER_SECONDS", 2)
    calls, over = [], threading.Event()

    def audit(context):
        calls.append("answered")
        time.sleep(3)  # longer than a caller bears silence
        return "done"

    with services.virtual_hosts() as (url,), contextlib.closing(Bus(url, ())) as bus:
        server = bus.serve(callers.WORKERS, "worker", types.SimpleNamespace(audit=audit), 4)
        dispatch = server.dispatcher.dispatch

        def lose(_):
            """Like a worker that is killed, take the call and say no more."""
            server.dispatcher.dispatch = dispatch
            calls.append("lost")
            over.wait(30)

        if first_is_lost:
            server.dispatcher.dispatch = lose
        try:
            assert callers.WorkerCaller(bus).call({}, "audit", {}) == "done"
        finally:
            over.set()
            server.stop()
            server.wait()
    assert calls == ["lost"] * first_is_lost + ["answered"]


def test_a_caller_whose_reply_queue_was_missing_is_soon_answered_again():
    with services.virtual_hosts() as (url,), contextlib.closing(Bus(url, ())) as bus:
        worker = types.SimpleNamespace(show=lambda context: "shown")
        server = bus.serve(callers.WORKERS, "worker", worker, 4)
        try:
            # What a server notes when it is back at a restarted broker before its caller is.
            missing = server.listener._poll_style_listener._obsolete_reply_queues
            missing.add(bus.transport()._driver._get_reply_q(), "an earlier call")
            assert callers.WorkerCaller(bus).call({}, "show", {}) == "shown"
        finally:
            server.stop()
            server.wait()
