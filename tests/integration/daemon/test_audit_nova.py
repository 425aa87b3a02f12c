"""The audit asks Nova from the command line, and from a worker."""

import contextlib
import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

from reserver import conf
from reserver.worker.service import open_ledger
from tests import services
from tests.integration import cloud as processes
from tests.openstack.cloud import stand_ins
from tests.openstack.cloud.nova_api import PASSWORD, TOKEN, NovaApi
from tests.placement.inprocess import Cloud, uuid_of

_IN_TRANSACTION = """
SELECT 1 FROM pg_stat_activity
WHERE datname = current_database() AND xact_start IS NOT NULL AND pid != pg_backend_pid()
"""


@contextlib.contextmanager
def leaking(folder, **options):
    """A cloud with one leak, the API on its ledger, its Nova, and the settings to reach that."""
    nova = NovaApi()
    nova.hypervisor("a")
    with (
        processes.running(folder, **options) as cloud,
        stand_ins.serving(nova) as url,
        contextlib.closing(open_ledger(conf.defaults(connection=cloud.ledger_url))) as ledger,
    ):
        api = Cloud(ledger)
        api.provider("a", VCPU=4)
        api.claim("gone", "a")
        section = {"auth_type": "v3password", "auth_url": f"{url}/v3", "user_id": "admin"}
        yield cloud, api, nova, section | {"password": PASSWORD}


def audit(cloud, section, *flags):
    config = cloud.config({"nova": section})
    words = [processes.PROGRAMS / "reserver", "--debug", "--config-file", config, "audit", *flags]
    done = subprocess.run([*words, "-f", "json"], capture_output=True, text=True, timeout=120)
    assert not any(each in done.stdout + done.stderr for each in ("horse", TOKEN))
    return done


def test_the_command_needs_only_the_database_and_nova(tmp_path):
    with leaking(tmp_path, database="mariadb", bus=False) as (cloud, api, nova, section):
        refused = audit(cloud, section | {"password": "correct$horse"})
        assert (refused.returncode, "[nova] password" in refused.stderr) == (2, True)

        released = threading.Event()
        nova.intercept = lambda *_: released.wait() and None
        try:
            # The process must end although a thread of it still waits for Nova.
            silent = audit(cloud, section | {"audit_timeout": 0.2, "timeout": 3600}, "--fix")
        finally:
            released.set()
        (finding,) = json.loads(silent.stdout)["findings"]
        assert (silent.returncode, finding["kind"]) == (3, "nova-unchecked")

        assert api.usages("a") == {"VCPU": 1}
        assert (audit(cloud, section, "--fix").returncode, api.usages("a")) == (0, {"VCPU": 0})


def test_a_worker_goes_on_and_holds_no_transaction_while_it_waits_for_nova(tmp_path):
    asked, released = threading.Event(), threading.Event()

    def hold_up(path, _):
        if path.endswith(uuid_of("gone")):
            asked.set()
            released.wait()

    with leaking(tmp_path) as (cloud, api, nova, section), ThreadPoolExecutor() as pool:
        nova.intercept = hold_up
        settings = {"nova": section, "DEFAULT": {"debug": True}}
        (worker,) = cloud.ready(cloud.worker(settings=settings))
        client = cloud.client({"database": {"connection": None}})
        result = pool.submit(client.audit, fix=True)
        try:
            assert asked.wait(60)
            # Only the flow loop can say that no host fits.
            assert client.boot({"resources": {"VCPU": 99}}).state == "reverted"
            with services.engine(cloud.ledger_url).connect() as connection:
                processes.until(lambda: not connection.exec_driver_sql(_IN_TRANSACTION).all())
        finally:
            released.set()
        assert [(f.kind, f.fixed) for f in result.result().findings] == [
            ("leaked-allocation", True)
        ]
        assert api.usages("a") == {"VCPU": 0}
        assert PASSWORD not in worker.log()
        assert TOKEN not in worker.log()
