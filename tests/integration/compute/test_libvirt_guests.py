"""Real guests that are logged in to, switched, moved live and adopted, through real daemons."""

import os
import subprocess

import pytest

from reserver.errors import Refused
from reserver.model import ids
from tests import keys
from tests.integration.cloud import until
from tests.integration.compute import two_hosts
from tests.integration.compute.two_hosts import SMALL

KEY_A = 30  # Linux's code for it


@pytest.fixture(scope="module")
def daemons(tmp_path_factory):
    with two_hosts.running(tmp_path_factory.mktemp("cloud"), dedicated_cpus="1") as site:
        yield site


@pytest.fixture
def site(daemons):
    yield daemons
    daemons.clear()


def test_a_guest_reads_its_seed_and_keeps_its_uuid_through_moves_and_a_resize(site):
    secret, client = "#cloud-config\npassword: s3cret-word\n", site.client
    id = site.boot(name="Web_1", ssh_keys=[keys.PUBLIC], user_data=secret)
    log = until(lambda: secret in (text := client.instance_log(id).text) and text)
    assert all(each in log for each in ("cidata", "local-hostname: web-1", keys.PUBLIC, id))

    assert client.instance_move(id).moved[0].to == "b"
    assert client.instance_resize(id, {"MEMORY_MB": 48}).state == "committed"
    until(lambda: client.instance_log(id).text.count(secret) == 3)
    assert site.definition(id).findtext("memory") == str(48 * 1024)
    assert site.guests() == [("b", "running")]
    for log in site.cloud.folder.glob("*.log"):
        assert "s3cret" not in log.read_text()
    client.instance_release(id)
    assert list(site.hosts["a"].disk_path.iterdir()) == []


def test_a_guest_that_powers_itself_off_stays_off_though_libvirt_forgets_why(site):
    id, host = site.boot(), site.hosts["a"]
    with host.domain(id) as domain:
        domain.sendKey(0, 0, [KEY_A], 1, 0)
    assert site.await_state(id, "stopped").reason == "its guest shut itself down"
    host.stop()
    host.start()
    with host.domain(id) as domain:
        assert domain.state()[1] == 0  # unknown
    site.agents["a"].stop(None)
    site.agents["a"].start()
    site.cloud.ready(site.agents["a"])

    assert site.client.instance_move(id).moved[0].to == "b"
    assert (site.guests(), site.client.instance_show(id).state) == ([("b", "shutoff")], "stopped")
    assert site.client.instance_start(id).state == "running"
    until(lambda: site.boots(id) == 2)
    assert site.client.instance_reboot(id).state == "running"
    until(lambda: site.boots(id) == 3)
    assert site.client.instance_stop(id).state == "stopped"
    assert site.guests() == [("b", "shutoff")]


def test_a_guest_whose_qemu_is_killed_comes_back_and_the_history_says_so(site):
    id = site.boot()
    site.hosts["a"].kill_guests()
    until(lambda: site.boots(id) == 2)
    site.await_state(id, "running")
    assert "its guest crashed, and is started again at once" in site.history(id)


def test_a_guest_that_keeps_panicking_is_started_again_after_a_pause(site):
    image = site.hosts["a"].panicking_image("panicking")
    id = site.client.boot({"resources": SMALL, "image": image}).instances[0].id
    until(lambda: "its guest crashed, and is started again after 10 seconds" in site.history(id))


def test_a_paused_guest_stays_paused_through_a_live_move_and_is_not_moved_cold(site):
    id, client = site.boot(), site.client
    with site.hosts["a"].domain(id) as domain:
        domain.suspend()
    site.await_state(id, "paused")
    assert "it is paused" in client.instance_move(id).failed[0].reason
    assert client.instance_move(id, live=True).failed == ()
    assert (site.guests(), client.instance_show(id).state) == ([("b", "paused")], "paused")
    assert (client.instance_start(id).state, site.boots(id)) == ("running", 1)


def test_a_guest_with_a_cpu_of_its_own_moves_live_and_back_without_rebooting(site):
    id = site.boot(resources={"PCPU": 1, "MEMORY_MB": 32})
    for to in "ba":
        moves = site.client.instance_move(id, live=True)
        assert [each.to for each in moves.moved] == [to], moves.failed
        assert site.guests() == [(to, "running")]
        with site.hosts[to].domain(id) as domain:
            assert [each[3] for each in domain.vcpus()[0]] == [1]
            assert (domain.isPersistent(), f'"host": "{to}"' in domain.XMLDesc(2)) == (1, True)
    assert site.boots(id) == 1
    assert site.client.instance_stop(id).state == "stopped"  # so its program still runs


def foreign_domain(site, name, folder):
    host, uuid, disk = site.hosts["a"], ids.new(), folder / f"{name}.img"
    subprocess.run(["cp", host.image_path / site.image, disk], check=True)
    os.chown(disk, host.folder.stat().st_uid, -1)
    with host.connect() as connection:
        domain = connection.defineXML(
            f"""<domain type='qemu'><name>{name}</name><uuid>{uuid}</uuid>
            <memory unit='MiB'>40</memory><vcpu>1</vcpu><os><type>hvm</type></os>
            <features><acpi/></features><devices>
            <disk type='file'><source file='{disk}'/><target dev='hda'/></disk>
            <interface type='user'><mac address='52:54:00:12:34:56'/></interface>
            <serial type='pty'><log file='{folder}/{name}.txt' append='on'/></serial>
            </devices></domain>"""
        )
        domain.create()
        domain.setAutostart(True)
    until(lambda: site.client.instance_list(project="(foreign)"))
    return uuid, disk


def test_a_foreign_guest_is_counted_adopted_without_a_restart_and_moved(site):
    client, host = site.client, site.hosts["a"]
    id, disk = foreign_domain(site, "old-db", host.disk_path)
    assert [client.host_show("a").used[each] for each in ("MEMORY_MB", "DISK_GB")] == [40, 1]
    with pytest.raises(Refused, match="instance adopt"):
        client.instance_stop("old-db")

    adopted = client.instance_adopt("old-db", project="shop")
    assert (adopted.id, adopted.project, adopted.state) == (id, "shop", "running")
    with host.domain(id) as domain:
        assert (domain.name(), domain.autostart()) == ("old-db", 0)
    assert client.instance_move(id, live=True).failed == ()
    assert (site.guests(), site.boots(id)) == ([("b", "running")], 1)
    assert client.instance_move(id).failed == ()
    assert client.instance_resize(id, {"MEMORY_MB": 64}).state == "committed"
    root = site.definition(id)
    mac = root.find("devices/interface/mac").get("address")
    assert (mac, root.findtext("memory")) == ("52:54:00:12:34:56", "65536")
    assert (site.guests(), client.instance_list(project="(foreign)")) == ([("a", "running")], [])

    assert "its disk was kept" in client.instance_release(id).reason
    assert (site.guests(), disk.exists()) == ([], True)


def test_an_adopted_disk_outside_the_shared_folder_stays_on_its_host_until_it_is_erased(site):
    id, disk = foreign_domain(site, "local", site.hosts["a"].image_path)
    site.client.instance_adopt(id)
    assert f"{disk} is not in" in site.client.instance_move(id, live=True).failed[0].reason
    assert site.boots(id) == 1
    site.client.instance_release(id, erase=True)
    assert not disk.exists()
