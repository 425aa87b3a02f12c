"""Real daemons, a real bus, and listeners that know only oslo.messaging."""

import re
import sys
from pathlib import Path

import oslo_messaging
from oslo_config import cfg

from tests import services
from tests.integration.cloud import QUICK, Process, hosts, running, until

ROOT = Path(__file__).parents[3]


class Recorder(list):
    def info(self, context, publisher_id, event_type, payload, metadata):
        self.append((event_type, payload, metadata["message_id"]))

    def about(self, id):
        found = {m: p["reserver_object.data"] for _, p, m in self}.values()
        return sorted((each for each in found if each["id"] == id), key=lambda d: d["revision"])


def test_a_plain_listener_hears_of_a_boot_and_a_release(tmp_path):
    with running(tmp_path, QUICK | {"notifications": {"enabled": True}}) as cloud:
        cloud.ready(cloud.worker(), cloud.cleanup(), cloud.compute("rack", hosts("h1")))
        client = cloud.client()
        boot = client.boot({"key": "web", "resources": {"VCPU": 1}})
        instance = boot.instances[0].id

        # It starts late: the broker has kept what was sent so far.
        transport = oslo_messaging.get_notification_transport(cfg.ConfigOpts(), cloud.transport_url)
        target, heard = oslo_messaging.Target(topic="versioned_notifications"), Recorder()
        listener = oslo_messaging.get_notification_listener(transport, [target], [heard])
        listener.start()
        try:
            client.instance_release("web")
            until(lambda: len(heard.about(boot.id)) == 5 and len(heard.about(instance)) == 4)
        finally:
            listener.stop()
            listener.wait()
            transport.cleanup()

        assert [(each["state"], each["host"]) for each in heard.about(instance)] == [
            ("held", "h1"),
            ("starting", "h1"),
            ("running", "h1"),
            ("released", None),
        ]
        last = heard.about(boot.id)[-1]
        assert (last["state"], last["key"], last["instances"]) == ("committed", "web", [instance])
        assert last["request_id"].startswith("req-")
        page = (ROOT / "doc/use/notifications.rst").read_text()
        for event, payload, _ in heard:
            names = (event, payload["reserver_object.name"], *payload["reserver_object.data"])
            assert [each for each in names if not re.search(f'[`"]{each}[`"]', page)] == []

        command = [sys.executable, ROOT / "etc/examples/listener.py", cloud.transport_url]
        cloud.processes.append(example := Process("example", command, tmp_path / "example.log"))
        refused = client.boot({"resources": {"VCPU": 1000}})
        until(lambda: f"reservation.update {refused.id} reverted" in example.log())
        with services.engine(cloud.ledger_url).connect() as ledger:
            until(lambda: not ledger.exec_driver_sql("SELECT count(*) FROM notices").scalar())
