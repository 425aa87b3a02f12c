"""Embedded mode, used by many processes and threads at once."""

import collections
import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from reserver.client import Client
from tests.integration.cloud import Cloud, hosts

FLEET = {"hosts": hosts("a", "b", vcpus=2)}
FULL = {("a", "running"): 2, ("b", "running"): 2}


@pytest.fixture
def cloud(tmp_path):
    """No bus, and a ledger that does not exist yet."""
    with contextlib.closing(Cloud(tmp_path, None, None)) as cloud:
        yield cloud


def guests(cloud):
    return collections.Counter((each["host"], each["state"]) for each in cloud.guests())


def at_once(cloud, count, *arguments):
    started = [cloud.start(f"{arguments[0]}-{n}", "reserver", *arguments) for n in range(count)]
    return sorted(each.wait(120) for each in started), [each.log() for each in started]


def test_many_commands_on_a_new_ledger_never_overbook_and_none_fails(cloud, tmp_path):
    (tmp_path / "fleet.json").write_text(json.dumps(FLEET))
    codes, logs = at_once(cloud, 4, "fleet", "import", tmp_path / "fleet.json")
    assert codes == [0] * 4, logs
    codes, logs = at_once(cloud, 7, "boot", "--resource", "VCPU=1")
    assert codes == [0] * 4 + [3] * 3, logs
    assert guests(cloud) == FULL
    assert cloud.client().audit().findings == ()


def test_threads_share_one_client(cloud):
    client = cloud.client()
    with ThreadPoolExecutor(20) as pool:
        list(pool.map(client.fleet_import, [FLEET] * 4))
        results = list(pool.map(client.boot, [{"resources": {"VCPU": 1}}] * 20))
    assert collections.Counter(each.cause for each in results) == {None: 4, "no-capacity": 16}
    assert guests(cloud) == FULL
    assert client.audit().findings == ()


def test_a_client_may_be_closed_twice():
    with Client.from_config() as client:
        client.fleet_import({"hosts": [{"name": "a", "inventory": {"VCPU": 1}}]})
        assert client.boot({"resources": {"VCPU": 1}}).state == "committed"
        client.close()
