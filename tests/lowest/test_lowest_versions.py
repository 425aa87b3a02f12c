import importlib.metadata
import json
import subprocess

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests import services
from tests.integration.cloud import PROGRAMS, hosts, running
from tests.lowest import pins

# What the upper constraints of OpenStack 2026.1 fix, of the packages that Reserver needs.
OPENSTACK_2026_1 = {
    "alembic": "1.18.4",
    "automaton": "3.3.0",
    "cliff": "4.13.3",
    "defusedxml": "0.7.1",
    "greenlet": "3.3.2",
    "gunicorn": "25.2.0",
    "jsonschema": "4.26.0",
    "keystoneauth1": "5.13.1",
    "keystonemiddleware": "12.0.0",
    "kombu": "5.6.2",
    "microversion-parse": "2.1.0",
    "numpy": "2.2.6",
    "os-resource-classes": "1.1.0",
    "os-traits": "3.6.0",
    "oslo.config": "10.3.0",
    "oslo.context": "6.3.0",
    "oslo.log": "8.1.0",
    "oslo.messaging": "17.3.0",
    "oslo.middleware": "8.0.0",
    "oslo.policy": "5.0.0",
    "oslo.service": "4.5.1",
    "prometheus-client": "0.24.1",
    "PyMySQL": "1.1.2",
    "python-memcached": "1.62",
    "PyYAML": "6.0.3",
    "rich": "14.3.3",
    "SQLAlchemy": "2.0.46",
    "stevedore": "5.7.0",
    "taskflow": "6.2.0",
    "tenacity": "9.1.4",
    "urllib3": "2.6.3",
    "WebOb": "1.8.9",
}


def test_the_lowest_versions_are_the_ones_installed():
    lowest = {name: Version(version) for name, version in pins.lowest().items()}
    assert {name: Version(importlib.metadata.version(name)) for name in lowest} == lowest


def test_the_bounds_admit_the_versions_of_openstack():
    bounds = {each.name: each.specifier for each in map(Requirement, pins.requirements())}
    fixed = {name: version for name, version in OPENSTACK_2026_1.items() if name in bounds}
    assert {"oslo.messaging", "taskflow", "gunicorn"} <= fixed.keys()
    assert [name for name, version in fixed.items() if version not in bounds[name]] == []


@pytest.mark.parametrize("database", services.SERVERS)
def test_a_guest_is_booted_moved_and_released_over_the_bus(tmp_path, database):
    with running(tmp_path, database=database) as cloud:
        cloud.ready(cloud.worker(), cloud.cleanup(), cloud.compute("rack", hosts("h1", "h2")))
        boot = [PROGRAMS / "reserver", "--config-file", cloud.config(), "boot", "--name", "web"]
        out = subprocess.check_output([*boot, "--resource", "VCPU=2", "-f", "json"])
        (instance,) = json.loads(out)["instances"]
        assert [(g["host"], g["state"]) for g in cloud.guests()] == [(instance["host"], "running")]

        client = cloud.client()
        (moved,) = client.instance_move("web").moved
        assert [(g["host"], g["state"]) for g in cloud.guests()] == [(moved.to, "running")]
        client.instance_release("web")
        assert (cloud.guests(), client.audit().findings) == ([], ())
