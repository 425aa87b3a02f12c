"""A daemon does not outlive any of its threads, and no thread can keep it from stopping."""

import json
import signal
import sys
import threading
from pathlib import Path

import psutil
import pytest

from reserver.daemon import threads
from reserver.errors import BadInput, ReserverError
from tests.integration.cloud import hosts, running, until

FAULTY = Path(__file__).with_name("faulty.py")


@pytest.fixture(scope="module")
def cloud(tmp_path_factory):
    with running(tmp_path_factory.mktemp("cloud")) as cloud:
        yield cloud


@pytest.mark.parametrize(
    ("daemon", "function"),
    [
        ("worker", "reserver.worker.runtime.loop:Loop.turn"),
        ("cleanup", "reserver.worker.service:Service.archive"),
        ("compute", "reserver.rpc.bus:Bus.serve"),
    ],
)
def test_the_death_of_a_thread_ends_its_daemon_with_a_failure(cloud, tmp_path, daemon, function):
    (fleet := tmp_path / "fleet.json").write_text(json.dumps({"hosts": hosts("a")}))
    own = ["--simulate", fleet] if daemon == "compute" else []
    if daemon == "compute":
        cloud.worker("sound-worker")  # an agent listens only once it has registered
    process = cloud.start(daemon, sys.executable, FAULTY, daemon, function, "raise", fleet, *own)
    assert process.wait() == 1
    assert "an unexpected error: ZeroDivisionError('a planted fault')" in process.log()


def test_the_first_error_on_any_thread_is_raised_once_the_services_have_stopped():
    stopped = []

    def wrong():
        raise BadInput("a wrong setting")

    def service(stop):
        threading.Thread(target=wrong).start()
        stopped.append(stop.wait(30))
        raise ReserverError("a consequence")

    with pytest.raises(BadInput, match="a wrong setting"):
        threads.run_until_stopped([service])
    assert stopped == [True]


def test_a_service_that_ends_unasked_is_a_failure():
    with pytest.raises(ReserverError, match="ended without being told to stop"):
        threads.run_until_stopped([lambda stop: None, lambda stop: stop.wait(30)])


def test_a_service_that_hangs_does_not_outlast_sigterm(monkeypatch):
    monkeypatch.setattr(threads, "STOP_SECONDS", 0.1)
    released = threading.Event()

    def service(stop):
        signal.raise_signal(signal.SIGTERM)
        released.wait(30)

    with pytest.raises(ReserverError, match=r"had not finished 0\.1 s after"):
        threads.run_until_stopped([service])
    released.set()


def test_a_worker_starts_no_thread_for_a_call_while_another_is_idle(cloud):
    worker, client = cloud.worker("few-threads"), cloud.client()
    until(worker.is_ready)
    for _ in range(100):
        client.explain({"resources": {"VCPU": 1}})
    assert psutil.Process(worker.pid).num_threads() < 50
    worker.stop(signal.SIGTERM)
