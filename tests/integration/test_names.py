"""The look-ups and the migration that depend on a database's own SQL."""

import contextlib
import json

import pytest

from reserver.client import Client
from reserver.errors import Forbidden, NotFound
from reserver.ledger import migrate
from tests import services
from tests.integration.cloud import Cloud
from tests.released import record
from tests.released.test_released import put_back
from tests.world import vcpu


@pytest.mark.parametrize("database", services.DATABASES)
def test_an_upgraded_ledger_protects_old_moves_and_finds_rejected_boots(database, tmp_path):
    state = json.loads((record.HERE / "0.1.0" / "state.json").read_text())
    with (
        services.database(database, tmp_path) as url,
        contextlib.closing(Cloud(tmp_path, url, None)) as cloud,
        contextlib.ExitStack() as stack,
    ):
        put_back(state, url, cloud.state_path)
        migrate.upgrade(url)
        client = cloud.client()
        member = stack.enter_context(
            Client.from_config(cloud.config(None), context={"project_id": "default"})
        )
        (move,) = (each for each in client.list() if each.kind == "move")
        with pytest.raises(Forbidden):
            member.retry(move.id)
        assert member.commit("held").state == "committed"

        name = '5%_/\\"é'
        rejected = client.boot(vcpu(9999, name=name, group={"name": "g2", "policy": "affinity"}))
        assert client.show(name).id == rejected.id
        for other in ("g2", "%", name.upper()):
            with pytest.raises(NotFound):
                client.show(other)
