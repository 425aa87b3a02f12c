"""Real workers whose connections to the database go silent, or whose flows stand still."""

import contextlib
import json
import sys

import pytest

from reserver.cmd.cli import main
from tests.integration.cloud import hosts, running, until
from tests.integration.daemon.test_threads import FAULTY
from tests.proxy import Proxy

ONE = {"resources": {"VCPU": 1}}
PORTS = {"postgresql": 5432, "mariadb": 3306}


def first_served_by(boot):
    return int(boot.history[0].by.rpartition("-")[2])


@pytest.mark.parametrize("database", PORTS)
def test_a_worker_reconnects_and_obeys_sigterm(tmp_path, database):
    with (
        running(tmp_path, database=database) as cloud,
        contextlib.closing(Proxy(cloud.ledger_url, PORTS[database])) as proxy,
    ):
        worker = cloud.worker(settings={"database": {"connection": proxy.url}})
        cloud.ready(worker, cloud.compute("rack", hosts("a")))
        client = cloud.client()
        assert client.boot(ONE).state == "committed"
        assert proxy.silence()
        assert client.boot(ONE).state == "committed"
        assert "cutting a connection to the ledger" in worker.log()
        assert client.audit().findings == ()
        assert proxy.silence()
        assert worker.stop() == 0
        assert "Traceback" not in worker.log()


def test_a_worker_whose_flows_stand_still_fails_status_and_leaves_calls_to_others(tmp_path, capsys):
    trigger = tmp_path / "hang"
    fault = ("worker", "reserver.worker.runtime.loop:Loop.turn", "hang", trigger)
    with running(tmp_path) as cloud:
        stalled, sound = cloud.start("stalled", sys.executable, FAULTY, *fault), cloud.worker()
        cloud.ready(stalled, sound, cloud.compute("rack", hosts("a")))
        trigger.touch()
        until(trigger.with_suffix(".seen").exists)
        assert main(["status", "-f", "json", "--config-file", str(cloud.config())]) == 1
        rows = {each["check"]: each for each in json.loads(capsys.readouterr().out)}
        assert rows["workers"]["status"] == "failed"

        until(lambda: "takes no calls" in stalled.log())
        client = cloud.client()
        assert {first_served_by(client.boot(ONE)) for _ in range(4)} == {sound.pid}

        trigger.unlink()
        until(lambda: stalled.log().count(" is ready") == 2)
        until(lambda: first_served_by(client.boot(ONE)) == stalled.pid)
        assert stalled.stop() == 0
