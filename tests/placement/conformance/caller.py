"""A caller that makes random choices and mistakes, and remembers what it has made."""

import copy
import json
import random
import uuid
from urllib.parse import urlencode

CLASSES = ("VCPU", "MEMORY_MB", "DISK_GB", "CUSTOM_A", "CUSTOM_B")
TRAITS = ("HW_CPU_X86_AVX", "HW_NUMA_ROOT", "CUSTOM_RED", "CUSTOM_BLUE")
SHARES = "MISC_SHARES_VIA_AGGREGATE"
# Legal in Placement, but hard for a ledger whose own names are stricter, or are joined by "/".
ODD_NAMES = (
    *("a/b", "a", "b", "/", "a/", "..", "A", "a ", " a", " ", "a\tb", "a\nb", "a:b", "a%2Fb", "-x"),
    *(
        "zürich",
        "計算ノード",
        "🖥",
        "x" * 200,
        "é" * 200,
        "x" * 199 + "y",
        "<b>'\"\\%_",
        "0",
        "null",
    ),
    "12345678-1234-1234-1234-123456789abc",
)
OWNERS = ("p1", "p2", "P1", "p1 ", "a/b:c", "проект", "x" * 255, "default")
WRONG_VALUES = (None, True, -1, 0, 1.5, 2.0, 2**31, "", "x", "é", "x" * 256, [], [[]], {}, {"x": 1})
WRONG_TEXTS = (
    "",
    " ",
    "x",
    ",",
    "!",
    "in:",
    "!in:",
    ":",
    "VCPU",
    "VCPU:0",
    "VCPU:x",
    "é",
    "0",
    "-1",
)
WRONG_HEADERS = (
    ("Accept", "text/plain"),
    ("Accept", "*/*"),
    ("Content-Type", "text/plain"),
    ("Content-Type", "application/json; charset=UTF-8"),
    ("X-Roles", "member"),
)


class Caller(random.Random):
    def __init__(self, seed, pair):
        super().__init__(seed)
        self.pair, self.careful = pair, False
        self.only_version = None
        self.providers = {}  # As Placement last listed them, by UUID.
        self.aggregates = [self.uuid() for _ in range(3)]
        self.consumers = [self.uuid() for _ in range(6)]
        self.owners = ["p1", *self.sample(OWNERS, 2)]

    def chance(self, share):
        return self.random() < share

    def slips(self, share=0.04):
        return not self.careful and self.chance(share)

    def some(self, items, least=0, most=2):
        items = list(items)
        return self.sample(items, min(len(items), self.randint(least, most)))

    def version(self, first=0, last=39):
        """Mostly one that has the call, which was added in 1.`first`."""
        if self.only_version is not None:
            return self.only_version
        if self.slips():
            return self.randint(0, 39)
        return last if self.careful or self.chance(0.3) else self.randint(first, last)

    def uuid(self):
        return str(uuid.UUID(int=self.getrandbits(128), version=4))

    def spelt(self, uuid):
        """The UUID, now and then in another of its forms."""
        return self.choice([uuid.upper(), uuid.replace("-", "")]) if self.slips(0.03) else uuid

    def provider(self):
        if not self.providers or self.slips(0.03):
            return self.uuid()
        return self.spelt(self.choice(list(self.providers)))

    def resource_class(self):
        if self.slips(0.03):
            return self.choice(["CUSTOM_C", "NO_SUCH", "vcpu", "PCPU"])
        return self.choices(CLASSES, (4, 3, 3, 1, 1))[0]

    def trait(self):
        return self.choice(["CUSTOM_GREEN", "NO_SUCH"] if self.slips(0.03) else TRAITS)

    def aggregate(self):
        return self.spelt(self.choice(self.aggregates))

    def generation(self, right):
        if self.slips(0.07):
            return self.choice([None, 0, (right or 0) + 1, (right or 0) - 1])
        return right

    def read(self, path):
        """What is there now, or {}."""
        answer = self.pair.call("GET", path)
        return answer.body if answer.status == 200 else {}

    def list_providers(self):
        listed = self.read("/resource_providers")["resource_providers"]
        self.providers = {each["uuid"]: each for each in sorted(listed, key=lambda p: p["uuid"])}

    def call(self, method, path, body=None, version=None, query=()):
        """Make the call, now and then with a mistake in it."""
        version, headers, query = self.version() if version is None else version, (), list(query)
        if body is not None and self.slips(0.06):
            body = self._spoilt(body)
        if query and self.slips(0.08):
            query = self._spoilt_query(query)
        if self.slips(0.02):
            headers = (self.choice(WRONG_HEADERS),)
        path += f"?{urlencode(query)}" if query else ""
        return self.pair.call(method, path, body, version, headers)

    def _spoilt(self, body):
        if self.chance(0.1):
            return self.choice([json.dumps(body).encode()[:-1], b"", b"\xff", b"[]", b"null"])
        whole = {"body": copy.deepcopy(body)}
        container, key = self.choice(list(_places(whole)))
        if container is not whole and self.chance(0.3):
            value = container.pop(key)
            if isinstance(container, dict) and self.chance(0.5):
                container[self.choice(["extra", key.lower(), ""])] = value
        else:
            container[key] = self.choice(WRONG_VALUES)
        return whole["body"]

    def _spoilt_query(self, query):
        key, value = query.pop(self.randrange(len(query)))
        wrong = self.choice(WRONG_TEXTS)
        return query + self.choice(
            [
                [],
                [(key, wrong)],
                [(key, f"{value}{wrong}")],
                [(key, value), (key, value)],
                [(key, wrong), (key, value)],
                [(key, value), ("extra", "1")],
            ]
        )


def _places(container):
    for key in container if isinstance(container, dict) else range(len(container)):
        yield container, key
        if isinstance(container[key], dict | list):
            yield from _places(container[key])
