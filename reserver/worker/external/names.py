"""The traits and resource classes that Placement's API knows, standard or registered."""

from collections.abc import Iterable

import os_resource_classes
import os_traits

from reserver.ledger.reader import Reader
from reserver.model import ids
from reserver.model.storage.records import RegisteredNameRecord
from reserver.model.storage.write_set import WriteSet

# Each standard name, with its position in its library.
Standard = dict[str, int]
TRAITS: Standard = {name: at for at, name in enumerate(sorted(os_traits.get_traits()))}
CLASSES: Standard = {name: at for at, name in enumerate(os_resource_classes.STANDARDS)}


class Registry:
    """The names of one kind. Its changes go into `writes`."""

    def __init__(self, kind: str, standard: Standard, reader: Reader, writes: WriteSet) -> None:
        self._prefix, self._standard = f"{kind}:", standard
        self._reader, self._writes = reader, writes
        self._read: dict[str, RegisteredNameRecord | None] = {}

    def __contains__(self, name: str) -> bool:
        return not self.unknown([name])

    def all(self) -> list[str]:
        found = (each.id for page in self._reader.scan(RegisteredNameRecord) for each in page)
        own = (id.removeprefix(self._prefix) for id in found if id.startswith(self._prefix))
        return sorted({*self._standard, *own}, key=self.position)

    def position(self, name: str) -> tuple[int, str]:
        """A key that sorts the standard names first, in their library's order."""
        return self._standard.get(name, len(self._standard)), name

    def unknown(self, names: Iterable[str]) -> list[str]:
        """Standard names cost no query."""
        return [name for name, record in self._records(names).items() if record is None]

    def use(self, names: Iterable[str]) -> None:
        """Make the write fail if one of these is deleted first, and such a delete fail after it."""
        for record in self._records(names).values():
            if record and record not in self._writes.inserts:
                self._writes.check_version(RegisteredNameRecord, record.id, record.version)

    def add(self, name: str) -> bool:
        """Return whether it is new."""
        if name in self:
            return False
        record = RegisteredNameRecord(
            id=self._prefix + name, version=ids.number(), rev=ids.number()
        )
        self._read[name] = record
        self._writes.inserts.append(record)
        return True

    def remove(self, name: str) -> None:
        if record := self._records([name]).get(name):
            self._writes.deletes.append(record)
            self._read[name] = None

    def _records(self, names: Iterable[str]) -> dict[str, RegisteredNameRecord | None]:
        wanted = [each for each in names if each not in self._standard]
        unread = {self._prefix + each: each for each in wanted if each not in self._read}
        found = self._reader.records(RegisteredNameRecord, unread)
        self._read |= {name: found.get(id) for id, name in unread.items()}
        return {each: self._read[each] for each in wanted}
