"""A fleet that passes the 16 MiB which RabbitMQ 4 and MariaDB accept by default."""

import contextlib
import hashlib
import json
import tempfile
from pathlib import Path

import pytest

from reserver.ledger import migrate
from tests import servers, services
from tests.integration.cloud import Cloud

ACCEPTED = 16 * 2**20


@pytest.fixture
def cloud():
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o711)
        broker = servers.RabbitMQ(folder / "broker", home=servers.installed("rabbitmq4"))
        stack.callback(broker.close)
        broker.start()
        url = stack.enter_context(services.database("mariadb", folder))
        migrate.upgrade(url)
        cloud = stack.enter_context(contextlib.closing(Cloud(folder, url, broker.url)))
        cloud.ready(cloud.worker("a"), cloud.worker("b"))
        yield cloud


def fleet(vcpus):
    """Each host has some traits of its own, so that the fleet does not compress into one chunk."""

    def host(number):
        own = [hashlib.sha256(b"%d %d" % (number, n)).hexdigest().upper() for n in range(5)]
        usual = [f"A_FEATURE_THAT_EVERY_HOST_HAS_{n}" for n in range(70)]
        traits = sorted(f"CUSTOM_{each}" for each in own + usual)
        return {"name": f"host-{number:04}", "traits": traits, "inventory": {"VCPU": vcpus}}

    return {"hosts": [host(number) for number in range(7000)]}


def test_7000_hosts_of_75_traits_are_imported_changed_and_exported(cloud):
    client, changed = cloud.client(), fleet(vcpus=16)
    with services.engine(cloud.ledger_url).connect() as ledger:
        packet = ledger.exec_driver_sql("SELECT @@max_allowed_packet").scalar()
    assert len(json.dumps(changed)) > ACCEPTED >= packet
    assert len(client.fleet_import(fleet(vcpus=8)).added) == 7000
    assert len(client.fleet_import(changed).changed) == 7000
    assert client.fleet_export() == changed

    (table := cloud.folder / "one.csv").write_text("name,vcpus,memory_mb\nanother,4,4096\n")
    command = cloud.start("import", "reserver", "fleet", "import", table)
    assert command.wait() == 0, command.log()
    assert client.host_show("another").capacity["VCPU"] == 4
    with services.engine(cloud.ledger_url).connect() as ledger:
        assert ledger.exec_driver_sql("SELECT count(*) FROM chunks").scalar() == 0
