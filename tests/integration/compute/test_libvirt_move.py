"""A real QEMU guest, moved and resized by real daemons."""

import json
import subprocess

import pytest

from tests.integration.cloud import QUICK, running, until
from tests.world import pool

PATTERN = "-P 0x5a 8M 1M"


@pytest.fixture
def client(libvirt_host, tmp_path):
    """Hosts `a` and `b` share their disks, and `apart` has its own."""
    # Longer than the test waits, so a guest stops only by shutting itself down.
    compute = libvirt_host.compute_options() | {"shutdown_timeout": 600}
    with running(tmp_path, QUICK | {"compute": compute, "reservation": {}}) as cloud:
        own = {"a": {}, "b": {}, "apart": {"disk_path": tmp_path / "apart"}}
        agents = [
            cloud.start(
                name, "reserver-compute", settings={"DEFAULT": {"host": name}, "compute": options}
            )
            for name, options in own.items()
        ]
        cloud.ready(cloud.worker(), *agents)
        yield cloud.client()
    libvirt_host.clear()


def test_a_guest_moves_and_grows_with_its_disk_intact(client, libvirt_host):
    def only_guest():
        """Its claim, its process and its memory in MiB, once it is the only one."""
        ((claim, state),) = until(lambda: len(all := libvirt_host.states()) == 1 and all).items()
        assert state == "running"
        with libvirt_host.connect() as connection:
            domain = connection.lookupByName(f"reserver-{claim}")
            return claim, domain.ID(), domain.maxMemory() // 1024

    # The two hosts' folder counts once, and a full pool stops no move.
    client.fleet_import({"pools": [pool(1)]})
    client.host_set(["a", "b"], add_aggregates="shared")
    image = libvirt_host.acpi_image("acpi")
    resources = {"VCPU": 1, "MEMORY_MB": 64, "DISK_GB": 1}
    boot = client.boot({"resources": resources, "image": image, "host": "a"})
    assert boot.state == "committed", boot.reason
    instance, first = boot.instances[0].id, only_guest()
    (disk,) = libvirt_host.disk_path.glob("*.qcow2")
    # qemu-io from inside the guest's own QEMU, which has the file locked.
    libvirt_host.monitor(first[0], f'qemu-io -d virtio-disk0/virtio-backend "write {PATTERN}"')

    assert boot.instances[0].allocations["nfs"] == {"DISK_GB": 1}
    client.host_set("apart", add_aggregates="shared")  # by mistake, which its agent notices
    (failed,) = client.instance_move(instance, host="apart").failed
    assert "share no storage" in failed.reason
    assert only_guest() == first

    moves = client.instance_move(instance, host="b")
    assert [(each.from_, each.to) for each in moves.moved] == [("a", "b")], moves.failed
    moved = only_guest()
    assert moved[0] != first[0]

    client.fleet_import({"pools": [pool(2)]})
    resize = client.instance_resize(instance, {"MEMORY_MB": 96, "DISK_GB": 2})
    assert resize.state == "committed", resize.reason
    resized = only_guest()
    assert (client.instance_show(instance).host, resized[2]) == ("b", 96)

    shrink = client.instance_resize(instance, {"DISK_GB": 1})
    assert shrink.state == "reverted"
    assert any("cannot shrink" in each.detail for each in shrink.history)
    assert only_guest() == resized

    info = json.loads(subprocess.check_output(["qemu-img", "info", "-U", "--output=json", disk]))
    assert info["virtual-size"] == 2 * 2**30
    subprocess.run(["qemu-io", "-r", "-U", "-c", f"read {PATTERN}", disk], check=True)
    assert libvirt_host.disks() == [disk.name]
    assert client.audit().findings == ()
    client.instance_release(instance)
    assert (libvirt_host.states(), libvirt_host.disks()) == ({}, [])
