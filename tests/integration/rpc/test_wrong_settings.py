"""A daemon with a wrong setting for any of its buses exits with status 2, and names the setting."""

import pytest

from reserver import conf
from reserver.errors import BadInput
from reserver.rpc.callers import Buses
from tests.integration.cloud import hosts, running

RABBIT = "oslo_messaging_rabbit"


@pytest.fixture(scope="module")
def cloud(tmp_path_factory):
    with running(tmp_path_factory.mktemp("cloud"), database="sqlite") as cloud:
        yield cloud


def daemons(cloud, settings):
    agent = cloud.compute("agent", hosts("h", cell="east"), settings)
    return cloud.worker(settings=settings), cloud.cleanup(settings=settings), agent


def test_a_missing_certificate(cloud):
    for each in daemons(cloud, {RABBIT: {"ssl": True, "ssl_ca_file": cloud.folder / "absent.pem"}}):
        assert each.wait(40) == 2
        assert f"[{RABBIT}] ssl_ca_file: cannot read" in each.log()


def test_a_wrong_password_for_a_cells_bus(cloud):
    url = cloud.transport_url.replace("@", "-hunter2@")
    for each in daemons(cloud, {"cell_east": {"transport_url": url}}):
        assert each.wait(40) == 2
        assert "ACCESS_REFUSED" in each.log()
        assert "correct its transport_url" in each.log()
        assert "hunter2" not in each.log()


@pytest.mark.parametrize(
    ("url", "section", "words"),
    [
        ("http://{}/", "", r"^\[cell_east\] transport_url: must begin with rabbit://"),
        ("//{}/", "", r"^\[cell_east\] transport_url: expected rabbit://"),
        ("rabbit://127.0.0.1:99999/", "", r"^\[cell_east\] transport_url: a port must"),
        ("rabbit://{}/?sssl=1", "", r"^\[cell_east\] transport_url: 'sssl' is not an option"),
        ("rabbit://{}/?ssl=maybe", "", r"^\[cell_east\] transport_url: ssl: .*maybe"),
        ("rabbit://{}/?ssl=1&ssl_ca_file=/absent.pem", "", "ssl_ca_file: cannot read /absent"),
        ("rabbit://{}/", "heartbeat_timeout_threshold = soon", "heartbeat_timeout_threshold: "),
        ("rabbit://{}/", f"ssl = true\nssl_ca_file = {__file__}", "is not a PEM certificate"),
        ("rabbit://{}/", f"ssl = true\nssl_cert_file = {__file__}", "expected a PEM certificate"),
        ("rabbit://{}/", "rabbit_quorum_queue = 1\nrabbit_ha_queues = 1", "rabbit_ha_queues: "),
    ],
)
def test_a_wrong_setting_is_found_without_connecting(tmp_path, url, section, words):
    url = url.format("me:hunter2@127.0.0.1:1")
    file = tmp_path / "reserver.conf"
    file.write_text(f"[cell_east]\ntransport_url = {url}\n[{RABBIT}]\n{section}\n")
    with pytest.raises(BadInput, match=words) as raised:
        Buses(conf.load(file))
    assert "hunter2" not in str(raised.value)
