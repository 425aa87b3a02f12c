"""Real QEMU guests, booted through the client."""

import pytest

from tests.integration.cloud import QUICK, running, until


@pytest.fixture(params=["embedded", "bus"])
def client(request, libvirt_host, tmp_path):
    bus = request.param == "bus"
    settings = QUICK | {"compute": libvirt_host.compute_options(), "reservation": {}}
    with running(tmp_path, settings, database="postgresql" if bus else "sqlite", bus=bus) as cloud:
        if bus:
            cloud.ready(cloud.worker(), cloud.start("agent", "reserver-compute"))
        yield cloud.client()
    libvirt_host.clear()


def test_a_guest_is_paused_at_confirm_runs_at_commit_and_is_gone_at_expiry(client, libvirt_host):
    resources = {"VCPU": 1, "MEMORY_MB": 64, "DISK_GB": 1}
    request = {"resources": resources, "image": libvirt_host.image("blank.qcow2")}
    hold = client.reserve(request)
    assert hold.state == "reserved", hold.reason
    assert libvirt_host.states() == {}
    (claim,) = client.confirm(hold.id).claims
    assert libvirt_host.states() == {claim.id: "paused"}
    assert client.commit(hold.id).state == "committed"
    assert libvirt_host.states() == {claim.id: "running"}
    client.instance_release(claim.instance)
    assert libvirt_host.states() == {}

    hold = client.confirm(client.reserve(request).id)
    assert libvirt_host.states() == {hold.claims[0].id: "paused"}
    client.extend(hold.id, 1)
    until(lambda: client.show(hold.id).claims[0].state == "dropped")
    assert client.show(hold.id).cause == "expired"
    assert libvirt_host.states() == {}
    assert libvirt_host.disks() == []
    assert client.audit().findings == ()


def test_an_embedded_command_shows_what_happened_since_the_last_one(libvirt_host, tmp_path):
    settings = {"compute": libvirt_host.compute_options()}
    with running(tmp_path, settings, database="sqlite", bus=False) as cloud:
        with cloud.client() as client:
            id = client.boot({"resources": {"VCPU": 1, "MEMORY_MB": 16}}).instances[0].id
        for verb, state in (("suspend", "paused"), ("resume", "running"), ("destroy", "stopped")):
            with libvirt_host.domain(id) as domain:
                getattr(domain, verb)()
            with cloud.client() as client:
                assert client.instance_show(id).state == state
    libvirt_host.clear()


@pytest.mark.parametrize("client", ["embedded"], indirect=True)
def test_a_real_host_takes_the_overcommit_and_the_gpu_that_were_imported(client, libvirt_host):
    client.boot({"resources": {"VCPU": 1, "MEMORY_MB": 16}, "name": "first"})
    (host,) = client.host_list()
    cpus = host.capacity["VCPU"]
    inventory = {"VCPU": {"total": cpus, "allocation_ratio": 4}, "MEMORY_MB": 256, "PGPU": 1}
    client.fleet_import({"hosts": [{"name": host.name, "inventory": inventory}]})
    for wanted in ({"VCPU": min(cpus, 8)}, {"VCPU": 1, "PGPU": 1}):
        request = {"resources": {"MEMORY_MB": 16, **wanted}}
        assert client.explain(request).fits
        boot = client.boot(request)
        assert boot.state == "committed", boot.reason
    assert list(libvirt_host.states().values()) == ["running"] * 3
    assert client.audit().findings == ()
