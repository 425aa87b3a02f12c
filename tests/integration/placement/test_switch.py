"""The switch from a real Placement, and the way back into another."""

import contextlib
import json

import pytest
import urllib3

from reserver.client import Client
from reserver.cmd.cli import main
from reserver.errors import Unavailable
from reserver.importers.sources.placement_api import Service
from reserver.model.specs.placement_state import UNFINISHED
from tests.integration.cloud import running
from tests.placement import ours
from tests.placement.inprocess import Cloud, Reply, uuid_of
from tests.placement.server import HEADERS, placement

SHARES, SHARED = "MISC_SHARES_VIA_AGGREGATE", uuid_of("shared")
CONSUMERS = ("web", "nfv", "moving", "untyped", "large", "new")
PROJECTS = ("p", "pröject & co")
QUERIES = (
    "resources=VCPU:1,DISK_GB:10",
    f"resources=VCPU:2&member_of={SHARED}&required=!CUSTOM_SSD",
    "resources=VCPU:1&resources_NIC=CUSTOM_VF:1&required_NIC=CUSTOM_PHYSNET&group_policy=none",
)
TIMELESS = ("generation", "resource_provider_generation", "consumer_generation")


class Remote(Cloud):
    """The calls that Nova makes, to either service over HTTP."""

    def __init__(self, url):
        self.url, self._http = url, urllib3.PoolManager(retries=False, timeout=120)

    def call(self, method, path, body=None, version=37):
        headers = HEADERS | {"OpenStack-API-Version": f"placement 1.{version}"}
        data = None if body is None else json.dumps(body)
        response = self._http.request(method, self.url + path, body=data, headers=headers)
        return Reply(response.status, json.loads(response.data) if response.data else None)

    def answers(self, without=()):
        """By path, with each list in a fixed order."""
        paths = ["/resource_providers", "/traits?name=startswith:CUSTOM_", "/resource_classes"]
        paths += [f"/usages?project_id={each.replace('&', '%26')}&user_id=u" for each in PROJECTS]
        paths += [f"/allocation_candidates?{each}" for each in QUERIES]
        for each in self.must("GET", "/resource_providers")["resource_providers"]:
            parts = ("inventories", "traits", "aggregates", "usages", "allocations")
            paths += [f"/resource_providers/{each['uuid']}/{part}" for part in parts]
        found = {path: self.must("GET", path) for path in paths}
        for name in CONSUMERS:
            found[name] = self.must("GET", f"/allocations/{uuid_of(name)}", version=39)
        return ordered(found, without)


def ordered(value, without):
    if isinstance(value, list):
        return sorted((ordered(each, without) for each in value), key=repr)
    if isinstance(value, dict):
        return {k: ordered(v, without) for k, v in sorted(value.items()) if k not in without}
    return value


def fill(cloud):
    """Trees, sharing providers and consumers of each kind, of which one no longer fits."""
    for name in ("SSD", "PHYSNET", "UNUSED"):
        cloud.must("PUT", f"/traits/CUSTOM_{name}")
    for name in ("VF", "UNUSED"):
        cloud.must("PUT", f"/resource_classes/CUSTOM_{name}")
    cloud.provider("a", traits=["CUSTOM_SSD"], VCPU=8, DISK_GB=50)
    cloud.provider("b/é", VCPU=8)
    cloud.provider("numa", parent="b/é")
    cloud.provider("nic", parent="numa", traits=["CUSTOM_PHYSNET"], CUSTOM_VF=4)
    cloud.provider("full", traits=["COMPUTE_STATUS_DISABLED"], VCPU=8)
    cloud.provider("nfs", traits=[SHARES], DISK_GB=100)
    for name in ("a", "b/é", "nic", "nfs"):
        assert cloud.put(name, "aggregates", [SHARED]).status == 200
    for name, kind, project, held in (
        ("web", "INSTANCE", PROJECTS[0], {"a": {"VCPU": 2}, "nfs": {"DISK_GB": 20}}),
        ("nfv", "INSTANCE", PROJECTS[1], {"b/é": {"VCPU": 1}, "nic": {"CUSTOM_VF": 2}}),
        ("moving", "MIGRATION", PROJECTS[0], {"a": {"VCPU": 1}}),
    ):
        shares = {uuid_of(each): {"resources": amounts} for each, amounts in held.items()}
        body = {"allocations": shares, "consumer_type": kind, "project_id": project}
        cloud.must("PUT", f"/allocations/{uuid_of(name)}", cloud.consumer(name) | body, version=39)
    for name, held in (("untyped", "a"), ("untyped", "b/é"), ("large", {"full": {"VCPU": 7}})):
        assert cloud.claim(name, held).status == 204
    smaller = {"total": 4, "reserved": 1, "max_unit": 2, "step_size": 2, "allocation_ratio": 1.5}
    assert cloud.put("full", "inventories", {"VCPU": smaller}).status == 200


@pytest.fixture(scope="module")
def servers():
    with placement() as one, placement() as other:
        yield one, other


def emptied(server):
    server.load([])
    cloud = Remote(server.url)
    cloud.call("DELETE", f"/traits/{UNFINISHED}")
    return cloud


@pytest.fixture
def old(servers, monkeypatch):
    monkeypatch.setenv("OS_TOKEN", "admin")
    fill(cloud := emptied(servers[0]))
    return cloud


@pytest.fixture
def new(servers):
    return emptied(servers[1])


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    """The command line, embedded. It gives what it printed."""
    monkeypatch.setenv("OS_DEFAULT__STATE_PATH", str(tmp_path / "state"))

    def run(*words, status=0):
        found = main([str(each) for each in words])
        out, err = capsys.readouterr()
        assert found == status, out + err
        return json.loads(out) if "json" in words else " ".join((out + err).split())

    return run


@contextlib.contextmanager
def before_each_call(hook):
    """`hook(method, path)` runs before each of Reserver's calls to Placement."""
    send = Service._send

    def hooked(self, method, path, *rest):
        hook(method, path)
        return send(self, method, path, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Service, "_send", hooked)
        yield


def test_import_export_and_import_again_give_the_same_answers(old, new, run, tmp_path):
    with running(tmp_path) as cloud, ours.serving(tmp_path, cloud.ledger_url) as server:
        cloud.ready(cloud.worker())
        us = Remote(server.url)
        fleet = "--config-file", cloud.config({"database": {"connection": None}}), "fleet"

        result = run(*fleet, "import", old.url, "--external", "-f", "json")
        assert (result["added"], result["instances"]) == (["a", "b_é", "full", "nfs"], 5)
        assert us.answers() == (first := old.answers())
        assert all(first[f"/allocation_candidates?{q}"]["allocation_requests"] for q in QUERIES)
        assert "Nothing to change" in run(*fleet, "import", old.url, "--external")

        assert us.claim("new", "a").status == us.delete("moving").status == 204
        assert "--overwrite" in run(*fleet, "import", old.url, "--external", status=3)

        result = run(*fleet, "export", "--to-placement", new.url, "-f", "json")
        assert (result["providers"], result["consumers"]) == (6, 5)
        assert new.answers(without=TIMELESS) == us.answers(without=TIMELESS)
        assert new.consumer("new")["allocations"]

        assert new.claim("web", "b/é").status == 204
        assert "Nova went back" in run(*fleet, "import", old.url, "--external", status=3)
        assert cloud.client().fleet_import(new.url, external=True).freed == ()
        assert us.answers() == new.answers()
        assert [each.subject for each in cloud.client().audit().findings] == ["full VCPU"]


def test_saved_data_is_imported_as_the_service_would_be(old, run, tmp_path):
    file, external = tmp_path / "saved.json", ("fleet", "import", "--external")
    assert "Would add 4 external hosts" in run(*external, old.url, "--dry-run", "--save", file)
    assert "Added 4 external hosts" in run(*external, file)
    assert "Nothing to change" in run(*external, old.url)
    assert "only --to-placement" in run("fleet", "export")
    assert "only with --external" in run("fleet", "import", file, "--overwrite", status=2)


def test_a_change_during_the_first_pass_is_read_again(old, run):
    changes = [lambda: (old.hand_over("web", "new"), old.claim("web", "b/é"))]
    last = f"allocations/{uuid_of('large')}"
    with before_each_call(lambda _, path: path == last and changes and changes.pop()()):
        run("fleet", "import", old.url, "--external")
    assert not changes
    assert "Nothing to change" in run("fleet", "import", old.url, "--external")


@pytest.mark.parametrize(
    "change",
    [lambda old: old.delete("web"), lambda old: old.claim("moving", "b/é")],
    ids=["a delete, which raises no generation", "a move, which changes no usage"],
)
def test_nothing_is_imported_from_a_placement_that_has_changed_by_the_end(old, run, change):
    with before_each_call(lambda _, path: path == "traits" and change(old)):
        assert "kept changing" in run("fleet", "import", old.url, "--external", status=1)
    assert run("host", "list", "-f", "json") == []


def test_an_export_that_is_cut_short_again_and_again_is_finished_by_the_next(old, new, run):
    run("fleet", "import", old.url, "--external")
    export, allowed = ("fleet", "export", "--to-placement", new.url), []

    def cut(method, _):
        if method != "GET" and next(allowed[0], None) is None:
            raise Unavailable("the connection was cut")

    with before_each_call(cut):
        for writes in (9, 12, 3):  # the last ends among the consumers
            allowed[:] = [iter(range(writes))]
            assert "not finished" in run(*export, status=1)
    assert "unfinished export" in run("fleet", "import", new.url, "--external", status=3)
    assert "Exported 6 providers and 5 consumers" in run(*export)
    assert new.answers(without=TIMELESS) == old.answers(without=TIMELESS)


def test_an_export_is_not_finished_if_the_ledger_changes_meanwhile(old, new, run):
    run("fleet", "import", old.url, "--external")

    def release(method, path):
        if (method, path) == ("PUT", f"traits/{UNFINISHED}"):
            with Client.from_config() as client:
                client.instance_release(uuid_of("web"))

    export = "fleet", "export", "--to-placement", new.url
    with before_each_call(release):
        assert "the ledger changed during the export" in run(*export, status=1)
    assert f"differs in the consumer {uuid_of('web')}" in run(*export, status=3)


def test_an_export_writes_nothing_into_a_placement_that_is_in_use(old, run):
    export, before = ("fleet", "export", "--to-placement", old.url), old.answers()
    assert "no external hosts" in run(*export, status=3)
    run("fleet", "import", old.url, "--external")
    assert "is not empty" in run(*export, status=3)
    assert old.answers() == before
