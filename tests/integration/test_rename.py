"""A rename on each database."""

import contextlib

from tests.integration.cloud import Cloud, hosts


def test_a_host_can_be_renamed_in_case_alone_with_a_guest_and_a_hold(ledger_url, tmp_path):
    request = {
        "resources": {"VCPU": 1},
        "host": "alder",
        "group": {"name": "g", "policy": "affinity"},
    }
    with contextlib.closing(Cloud(tmp_path, ledger_url, None)) as cloud:
        client = cloud.client()
        client.fleet_import({"hosts": hosts("alder")})
        client.boot(request)
        hold = client.reserve(request)
        client.host_rename("alder", "ALDER")
        client.commit(hold.id)
        assert [(h.name, h.used) for h in client.host_list()] == [("ALDER", {"VCPU": 2})]
        assert [(g["host"], g["state"]) for g in cloud.guests()] == [("ALDER", "running")] * 2
        assert client.audit().findings == ()
