"""What was written against a release, or stored by one, still works."""

import contextlib
import json
import sqlite3
import time

import pytest
import sqlalchemy as sa
from alembic import command, config

from reserver.importers.detect import read_flavors
from reserver.importers.files import read_fleet, read_request
from reserver.ledger import migrate
from reserver.model.specs.flavor import parse_flavors
from reserver.model.specs.host import parse_fleet
from reserver.model.specs.request import parse_request
from tests import services
from tests.integration.cloud import Cloud
from tests.released import record, surface
from tests.world import vcpu

RELEASES = sorted(path.parent for path in record.HERE.glob("*/surface.txt"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
CLOCKED = ("expires_at", "due_at", "quiet_since", "touched_at")


def test_there_is_a_release_to_hold_to():
    assert RELEASES


@each_release
def test_no_public_name_has_gone(release):
    released = (release / "surface.txt").read_text().splitlines()
    assert sorted(set(released) - set(surface.lines())) == []


@each_release
def test_its_files_are_still_read(release):
    state = json.loads((release / "state.json").read_text())["views"]
    hosts = parse_fleet(read_fleet(release / "fleet.yaml"))
    assert sorted(hosts, key=lambda host: host.name) == parse_fleet(state["fleet_export"])
    flavors = parse_flavors(read_flavors(release / "flavors.yaml")[0])
    assert sorted(flavors) == [each["name"] for each in state["flavor_list"]]
    assert parse_request(read_request(release / "request.json")).key == state["list"][0]["key"]


def put_back(state, url, state_path):
    """As if the release had stored it a moment ago."""
    late = int(time.time() * 1000) - state["at"]
    with services.engine(url).connect() as connection:
        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option("script_location", "reserver.ledger:migrations")
        command.upgrade(settings, state["revision"])
        for name, rows in state["rows"].items():
            table = sa.Table(name, sa.MetaData(), autoload_with=connection)
            for row in rows:
                later = {column: row[column] + late for column in CLOCKED if row.get(column)}
                connection.execute(table.insert(), row | later)
    for name, script in state["agents"].items():
        (state_path / name).parent.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(sqlite3.connect(state_path / name)) as db:
            db.executescript("\n".join(script))


def as_released(now, then):
    """Without the keys that were added since, and with those that follow the clock as they were."""
    if isinstance(now, dict) and isinstance(then, dict):
        clocked = {key: then[key] for key in ("expires_at", "waiting") if key in then}
        return {key: as_released(now[key], then[key]) for key in then if key in now} | clocked
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(as_released, now, then))
    return now


@each_release
@pytest.mark.parametrize("database", services.DATABASES)
def test_its_ledger_and_agent_state_open_whole_and_go_on(release, database, tmp_path):
    state = json.loads((release / "state.json").read_text())
    with (
        services.database(database, tmp_path) as url,
        contextlib.closing(Cloud(tmp_path, url, None)) as cloud,
    ):
        put_back(state, url, cloud.state_path)
        migrate.upgrade(url)
        client = cloud.client()
        assert as_released(record.views(client), state["views"]) == state["views"]
        assert client.audit().findings == ()

        assert client.commit("held").instances[0].state == "running"
        assert client.instance_move("moved").failed == ()
        live = [each.id for each in client.instance_list()]
        assert sorted(guest["instance"] for guest in cloud.guests()) == sorted(live)
        for id in live:
            client.instance_release(id)
        assert (cloud.guests(), client.audit().findings) == ([], ())


@pytest.mark.parametrize("database", services.DATABASES)
def test_an_upgrade_counts_the_members_of_a_group_by_host(database, tmp_path):
    sizes = {"a": 64, "b": 8, "c": 8}
    hosts = [{"name": name, "zone": "z", "inventory": {"VCPU": n}} for name, n in sizes.items()]
    soft = {"name": "soft", "policy": "soft-anti-affinity", "domain": "zone"}
    hard = {"name": "hard", "policy": "anti-affinity", "domain": "zone", "max_per_domain": 9}
    others = [soft | {"name": "by-host", "domain": "host"}, soft | {"name": "gone"}]
    with (
        services.database(database, tmp_path) as url,
        contextlib.closing(Cloud(tmp_path, url, None)) as cloud,
    ):
        migrate.upgrade(url)
        client = cloud.client()
        client.fleet_import({"hosts": hosts})
        for group in (soft, hard, *others):
            last = client.boot(vcpu(count=2, host="a", group=group))
        for each in last.instances:
            client.instance_release(each.id)
        with services.engine(url).connect() as connection:
            for id, text in connection.execute(sa.text("SELECT id, charges FROM instances")).all():
                old = {k: v for k, v in json.loads(text).items() if not k.startswith("apart:")}
                update = sa.text("UPDATE instances SET charges = :old WHERE id = :id")
                connection.execute(update, {"old": json.dumps(old), "id": id})
            connection.execute(sa.text("DELETE FROM counters WHERE scope LIKE 'apart%'"))
            connection.execute(sa.text("UPDATE alembic_version SET version_num = '0009'"))
        assert migrate.upgrade(url)[0] == "0009"
        assert client.audit().findings == ()
        for group in (soft, hard):
            booted = client.boot(vcpu(count=2, group=group))
            assert sorted(each.host for each in booted.instances) == ["b", "c"]
