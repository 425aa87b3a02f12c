"""Pools on the command line."""

import json
import re

import pytest
import yaml

from tests.integration.cmd.commands.test_openstack_imports import provider, uuid
from tests.integration.cmd.conftest import ETC
from tests.unit.importers import openstack

FLEET = ETC / "fleet-with-pool.yaml"
BOOT = "boot --resource VCPU=1 --resource"


@pytest.fixture
def cli(empty):
    assert "Would add 2 hosts and 1 pool," in empty("fleet import --dry-run", FLEET).out
    empty("fleet import", FLEET)
    empty(BOOT, "DISK_GB=600", "--name", "db")
    return empty


def test_lists_and_top_show_a_pool_once(cli):
    assert re.search(r"nfs-1 +up \(pool\) .*600/1000", listed := cli("host list").out)
    assert re.search(r"node-01 .* nfs-1", listed)
    assert re.search(
        r"Pool nfs-1.*shared by +node-01, node-02.*db", cli("host show nfs-1").out, re.S
    )
    assert re.search(r"nfs-1 +DISK_GB=600", cli("instance show db").out)
    assert re.search(r" 2/2 .*Pools.*nfs-1 +DISK_GB .* 600/1000", cli("top --once").out, re.S)
    assert yaml.safe_load(cli("fleet export").out) == yaml.safe_load(FLEET.read_text())


def test_a_list_of_nova_s_aggregates_leaves_a_pool_in_its_own(cli, tmp_path):
    listing = [openstack.AGGREGATES[0], [1, "on-nfs", None, {}, ["node-01", "node-02"]]]
    (path := tmp_path / "aggregates").write_text(openstack.printed(listing, "json"))
    assert cli.json("fleet import", path)["changed"] == []


def test_a_sharing_provider_from_placement_serves_the_hosts_of_its_aggregate(empty, tmp_path):
    shared = {"aggregates": [uuid(9)]}
    providers = [
        provider(1, "cmp", VCPU=8, DISK_GB=50) | shared,
        provider(2, "ceph", traits=["MISC_SHARES_VIA_AGGREGATE"], DISK_GB=100) | shared,
    ]
    consumers = {
        uuid(7): {"allocations": {uuid(2): {"resources": {"DISK_GB": 30}}}},
        uuid(8): {"allocations": {uuid(1): {"resources": {"DISK_GB": 5}}}},
    }
    saved = {"resource_providers": providers, "consumers": consumers}
    (path := tmp_path / "saved").write_text(json.dumps(saved))
    assert "'ceph': shared in Placement, and so a pool" in empty("fleet import", path).err
    empty(BOOT, "DISK_GB=71", status=3)
    (instance,) = empty.json(BOOT, "DISK_GB=70")["instances"]
    assert instance["allocations"] == {"cmp": {"VCPU": 1}, "ceph": {"DISK_GB": 70}}
    again = empty.json("fleet import", path)
    assert (again["unchanged"], again["instances"]) == (2, 0)
    host = empty.json("host show cmp")  # Its own disk is shown for as long as something is on it.
    assert (host["used"]["DISK_GB"], host["capacity"]["DISK_GB"]) == (5, 50)
    assert empty.json("audit")["findings"] == []
