"""No statement grows with the fleet. The limits are made small here, as is the fleet."""

import contextlib
import uuid

import pytest
import sqlalchemy as sa

from reserver.ledger.database import Database
from reserver.ledger.queries import rows
from reserver.ledger.store import Ledger
from reserver.model import limits
from reserver.model.specs.host import parse_fleet
from reserver.model.storage.records import HostRecord
from reserver.model.storage.write_set import WriteSet
from reserver.worker.api.chunk_store import ChunkStore
from reserver.worker.hosts import inventory
from tests.integration.cloud import Cloud, hosts

LIMIT = 4000
NAMES = [f"host-{n:03}" for n in range(150)]


@pytest.fixture
def lengths(monkeypatch):
    """The length of the parameters of each statement that is sent."""
    monkeypatch.setattr(limits, "STATEMENT_BYTES", LIMIT)
    monkeypatch.setattr(rows, "PAGE", 20)
    found = []

    def note(connection, cursor, statement, parameters, context, many):
        found.append(len(str(parameters)))

    sa.event.listen(sa.Engine, "before_cursor_execute", note)
    yield found
    sa.event.remove(sa.Engine, "before_cursor_execute", note)


def fleet(trait, instances):
    shares = enumerate({name: {"VCPU": 1}} for name in NAMES[:instances])
    return {
        "hosts": hosts(*NAMES, traits=[f"CUSTOM_{trait}_{n}" for n in range(10)]),
        "instances": [{"id": str(uuid.UUID(int=n)), "allocations": each} for n, each in shares],
    }


def test_imports_and_gangs_are_written_in_small_statements(ledger_url, tmp_path, lengths):
    with contextlib.closing(Cloud(tmp_path, ledger_url, None)) as cloud:
        client = cloud.client()
        added, changed = (
            client.fleet_import(fleet("OLD", 150)),
            client.fleet_import(fleet("NEW", 9)),
        )
        assert (len(added.added), len(changed.changed), changed.instances) == (150, 150, 141)
        assert parse_fleet(client.fleet_export()) == parse_fleet(fleet("NEW", 0))
        assert client.boot({"resources": {"VCPU": 1}, "count": 60}).state == "committed"
        assert client.audit().findings == ()
    assert max(lengths) < 3 * LIMIT  # the parameters' names and escapes are counted too


@pytest.mark.usefixtures("lengths")
def test_a_guard_that_fails_in_the_last_statement_undoes_the_earlier_ones(ledger_url):
    def records():
        return ledger.read(lambda reader: reader.records(HostRecord, NAMES))

    with contextlib.closing(Ledger(Database(ledger_url))) as ledger:
        writes = WriteSet()
        for host in parse_fleet(fleet("OLD", 0)):
            inventory.add(writes, host)
        assert ledger.write([writes]) == [True]
        before, writes = records(), WriteSet()
        for record in records().values():
            record.disabled = True
            record.version += record.id == NAMES[-1]
            writes.edit(record)
        assert ledger.write([writes]) == [False]
        assert records() == before


def test_a_chunk_of_full_size_comes_back_whole(ledger_url):
    text = "A+/=" * (limits.MESSAGE_BYTES // 4)
    with contextlib.closing(Ledger(Database(ledger_url))) as ledger:
        store = ChunkStore(ledger)
        store.put("call", 0, text)
        assert store.get("call", 0) == text
        store.drop("call", 1)
        assert ledger.read(lambda reader: reader.expired_chunks(2**62, 1)) == []
