"""The command line on a ledger that only Nova uses, with no bus and no worker."""

import contextlib
import re

import pytest

from reserver import conf
from reserver.model.specs.host import SHARES
from reserver.worker.service import open_ledger
from tests.placement import ours
from tests.placement.inprocess import Cloud, stamp, uuid_of

VM, MIGRATION, GROUP = map(uuid_of, ("vm", "migration", "g"))
GLOBAL_ID = "X-OpenStack-Request-ID"


def fill(ledger):
    """A server that is moving from a to b, a deleted one, and a request that found no host."""
    cloud = Cloud(ledger)
    for host in "ab":
        cloud.provider(host, VCPU=4)
    cloud.provider("b_gpu0", parent="b", VGPU=1)
    cloud.provider("ceph", traits=[SHARES], DISK_GB=100)
    cloud.request_id = "req-boot"
    cloud.claim("vm", "a", stamp("g"))
    cloud.request_id = "req-move"
    cloud.hand_over("vm", "migration")
    cloud.claim("vm", {"b": {"VCPU": 1}, "ceph": {"DISK_GB": 10}}, stamp("g"))
    cloud.request_id = None
    cloud.claim("gone", "a")
    cloud.delete("gone")
    cloud.request_id = "req-large"
    cloud.candidates("resources=VCPU:9")
    assert cloud.api.failures.flush(20)


@pytest.fixture
def nova(empty, ledger_url, monkeypatch):
    monkeypatch.setenv("OS_DATABASE__CONNECTION", ledger_url)
    with contextlib.closing(open_ledger(conf.load())) as ledger:
        fill(ledger)
    return empty


def test_the_views_say_what_nova_did_and_start_no_agent(nova, tmp_path):
    assert f"allocated on a, for a migration of {VM}" in nova("list").out
    assert "no-capacity: see reserver show req-large" in nova("list --state reverted").out
    assert "2 hosts with no room for VCPU=9" in nova("show req-large").out
    assert nova.json("show req-move")["instances"][0]["host"] == "b"

    server = nova.json("instance show", VM)
    assert server["allocations"] == {"b": {"VCPU": 1}, "ceph": {"DISK_GB": 10}}
    assert server["consumer"] == {
        **{"user": "u", "type": None, "generation": 1, "group": GROUP, "policy": "anti-affinity"},
        **{"server": None, "migrations": [MIGRATION]},
    }
    assert re.search(rf"moves server +{VM}", nova("instance show", MIGRATION).out)
    assert re.search(r"\(migration\) +allocated +a ", nova("instance list").out)
    assert nova.json("instance show", uuid_of("gone"))["reason"] == "Nova removed its allocations"

    assert {each["backend"] for each in nova.json("host list")} == {"external"}
    assert re.search(rf"b/gpu0 +b_gpu0 +{uuid_of('b_gpu0')}", nova("host show b").out)
    top = nova("top --once").out
    assert "1 server on 2 hosts, and 1 migration" in top
    assert "2 new servers, 1 request with" in top

    assert nova.json("capacity --resource VCPU=1 --external")["count"] == 6
    assert "3 VCPU would fit" in nova("explain --resource VCPU=4 --external", status=3).out
    assert nova.json("audit") == {"findings": []}
    assert "heal_allocations" in nova("db restored").out
    assert nova.json("instance release", MIGRATION)["state"] == "released"
    assert not (tmp_path / "state").exists()


def test_only_the_audit_reads_the_section_nova(nova, monkeypatch):
    monkeypatch.setenv("OS_NOVA__AUTH_TYPE", "password")
    assert "heal_allocations" in nova("db restored").out
    assert "[nova] auth_url: is missing" in nova("audit", status=2).err


def test_the_daemon_records_failures_under_the_header_even_as_it_stops(empty, tmp_path):
    asked, refused, provider = f"req-{VM}", f"req-{MIGRATION}", uuid_of("a")
    claim = {"allocations": {provider: {"resources": {"VCPU": 1}}}, "consumer_generation": None}
    claim |= {"project_id": "p", "user_id": "u", "consumer_type": "INSTANCE"}
    with ours.serving(tmp_path) as server:
        server.call("POST", "/resource_providers", {"name": "a", "uuid": provider})
        server.call("GET", "/allocation_candidates?resources=VCPU:1", None, {GLOBAL_ID: asked})
        assert server.call("PUT", f"/allocations/{VM}", claim, {GLOBAL_ID: refused}).status == 409
        assert server.stop() == 0
    assert "No host has any VCPU" in empty("show", asked, "--config-file", server.config).out
    assert empty.json("show", refused, "--config-file", server.config)["cause"] == "refused"
