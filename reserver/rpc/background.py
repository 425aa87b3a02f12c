"""Running a call that may hang or be unavailable, so that its caller can stop waiting for it."""

import functools
import logging
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import tenacity

from reserver.errors import Unavailable

LOG = logging.getLogger(__name__)

T = TypeVar("T")
_Inbox = queue.SimpleQueue[Any]

_MOST_IDLE = 128
_idle: list[_Inbox] = []  # one for each thread that waits for work
os.register_at_fork(after_in_child=_idle.clear)


def in_background(work: Callable[..., T], *arguments: object) -> Future[T]:
    """This uses a daemon thread, because an executor's thread would keep the process alive."""
    future: Future[T] = Future()
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="background", daemon=True).start()
    inbox.put((future, work, arguments))
    return future


def _serve(inbox: _Inbox) -> None:
    """Starting a thread costs more than most calls do, so it stays for the next."""
    while True:
        _run(*inbox.get())
        if len(_idle) >= _MOST_IDLE:
            return
        _idle.append(inbox)


def _run(future: Future[T], work: Callable[..., T], arguments: tuple[object, ...]) -> None:
    try:
        future.set_result(work(*arguments))
    except Exception as error:
        future.set_exception(error)


def keep_trying(work: Callable[[], object], stop: threading.Event) -> bool:
    """Retry while something is unavailable. Return False if told to stop before it works."""
    # The cache logs a problem only when it differs from the last one.
    warn = functools.lru_cache(1)(functools.partial(LOG.warning, "%s; waiting for it"))
    for attempt in tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(Unavailable),
        wait=tenacity.wait_exponential(0.15, max=2, exp_base=1.5),
        sleep=tenacity.sleep_using_event(stop),
        before_sleep=lambda state: warn(str(state.outcome and state.outcome.exception())),
    ):
        if stop.is_set():
            return False
        with attempt:
            work()
    return True
