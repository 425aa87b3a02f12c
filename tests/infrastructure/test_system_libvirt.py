"""Agents that run as the shipped unit has them, under a libvirtd that takes over their files."""

import os
from xml.etree import ElementTree

import psutil
import pytest

from tests import keys
from tests.infrastructure import system_libvirt
from tests.infrastructure.system_libvirt import AGENT, QEMU
from tests.integration.cloud import QUICK, running, until

SMALL = {"VCPU": 1, "MEMORY_MB": 64, "DISK_GB": 1}
COMPUTE = {
    "driver": "libvirt",
    "image_path": "/var/lib/reserver/images",
    "disk_path": "/var/lib/reserver/disks",
    "libvirt_network": system_libvirt.NETWORK,
    "shutdown_timeout": 0,
}


@pytest.fixture(scope="module")
def host():
    with system_libvirt.running() as host:
        yield host


@pytest.fixture(scope="module")
def cloud(host):
    with running(host.folder, QUICK | {"compute": COMPUTE, "reservation": {}}) as cloud:
        agents = [
            cloud.start(
                name,
                *host.agent_command(),
                settings={"DEFAULT": {"host": name, "state_path": None}},
            )
            for name in "ab"
        ]
        cloud.ready(cloud.worker(), *agents)
        assert {psutil.Process(each.pid).uids().effective for each in agents} == {AGENT}
        yield cloud


@pytest.fixture
def client(cloud, host):
    client = cloud.client()
    yield client
    assert client.audit().findings == ()
    for each in client.instance_list():
        client.instance_release(each.id)
    until(lambda: not host.states())
    assert host.disks() == []
    with host.connect() as connection:
        assert connection.listAllStoragePools() == []


def private(host, image, owner=0, group=AGENT, mode=0o640):
    os.chown(host.image_path / image, owner, group)
    (host.image_path / image).chmod(mode)
    return image


def boot(client, **fields):
    booted = client.boot({"resources": SMALL, "host": "a", **fields})
    assert booted.state == "committed", booted.reason
    assert booted.instances[0].state == "running"
    return booted.instances[0].id


@pytest.mark.parametrize(
    ("kind", "owner", "mode"), [("qcow2", 0, 0o640), ("raw", AGENT, 0o640), ("qcow2", AGENT, 0o600)]
)
def test_an_image_boots_again_once_libvirt_has_taken_it_over(client, host, kind, owner, mode):
    image = private(host, host.image(f"{kind}, <{mode}>", kind), owner, mode=mode)
    first = boot(client, image=image)
    assert (host.image_path / image).stat().st_uid == QEMU
    boot(client, image=image)
    client.instance_release(first)
    boot(client, image=image, host="b")
    assert list(host.states().values()) == ["running"] * 2


def test_a_running_guest_is_resized_and_moved(client, host):
    instance = boot(client, image=private(host, host.image("to move")))
    (disk,) = host.disk_path.glob("*.qcow2")
    assert (disk.stat().st_uid, disk.stat().st_mode & 0o777) == (QEMU, 0o600)

    resize = client.instance_resize(instance, {"MEMORY_MB": 96, "DISK_GB": 2})
    assert resize.state == "committed", resize.reason
    until(lambda: len(host.states()) == 1)
    shrink = client.instance_resize(instance, {"DISK_GB": 1})
    assert any("DISK_GB must be at least 2" in each.detail for each in shrink.history)
    for source, destination in ("ab", "ba"):
        moves = client.instance_move(instance, host=destination)
        assert [(each.from_, each.to) for each in moves.moved] == [(source, destination)], moves
        until(lambda: list(host.states().values()) == ["running"])
    with host.connect() as connection:
        (domain,) = connection.listAllDomains()
        assert (domain.maxMemory(), domain.blockInfo("vda")[0]) == (96 * 1024, 2 * 2**30)


def test_a_guest_reads_its_seed_and_keeps_its_uuid_and_mac_address(client, host):
    image = private(host, host.talking_image("talking"))
    id = boot(client, image=image, ssh_keys=[keys.PUBLIC])

    def mac_after(boots):
        until(lambda: client.instance_log(id).text.count(keys.PUBLIC) == boots)
        with host.domain(id) as domain:
            assert domain.isActive()
            return ElementTree.fromstring(domain.XMLDesc()).find(".//mac").get("address")

    mac = mac_after(boots=1)
    assert client.instance_move(id).moved[0].to == "b"
    assert mac_after(boots=2) == mac
    assert client.instance_resize(id, {"MEMORY_MB": 96}).state == "committed"
    assert mac_after(boots=3) == mac


def test_an_image_that_only_libvirt_can_read_is_checked_like_any_other(client, host):
    outside = host.folder / "outside.img"
    outside.write_bytes(bytes(512))
    cases = {
        host.image("overlay", "qcow2", "1M", "-b", outside, "-F", "raw"): "refers to another file",
        host.image("data", "qcow2", "1M", "-o", f"data_file={outside}"): "refers to another file",
        host.image("vmdk", "vmdk"): "not qcow2 or raw",
        host.image("big", size="3G"): "DISK_GB of at least 3",
    }
    for image, words in cases.items():
        private(host, image, QEMU, QEMU)
        assert words in client.boot({"resources": SMALL, "host": "a", "image": image}).reason
