"""Sends each call to a real Placement and to us, and compares the answers."""

import collections
import json
import re
import uuid
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from tests import services
from tests.placement.conformance import calls, placement_bugs

# Nova, Neutron and Cyborg look for these in an error. Its other words may differ.
TEXTS = (
    "consumer generation conflict",
    "Conflicting resource provider name:",
    "No resource provider with uuid",
    "No inventory of class",
    "re-parenting a provider is not currently allowed",
)
HEADERS = ("content-type", "location", "cache-control", "openstack-api-version", "vary", "allow")
# These only have to be there.
VARYING_HEADERS = ("last-modified", "x-openstack-request-id")
# Placement leaves these out of some answers by accident, and we always send them.
FORGOTTEN_HEADERS = ("last-modified", "vary")
LARGEST_CAPACITY = 2_147_483_647_000_000  # one of the deliberate differences


class Difference(AssertionError):
    pass


class Pair:
    def __init__(self, real, ours):
        self.real, self.url, self.ledger_url = real, ours.url, ours.ledger_url
        # It may change a call on its way to us, to show that the comparison can fail.
        self.fault = lambda call: call
        self.sent, self.counts, self.tried = [], collections.Counter(), set()
        self.excused = collections.Counter()  # the differing answers, by Placement's bug
        self._tables = services.engine(real.database)

    def empty(self):
        calls.empty(self.real.url)
        calls.empty(self.url)
        self.sent.clear()

    def send(self, call):
        """Both answers, not yet compared."""
        with ThreadPoolExecutor(1) as thread:
            meanwhile = thread.submit(calls.send, self.real.url, call)
            ours, theirs = calls.send(self.url, self.fault(call)), meanwhile.result()
        self.sent.append(f"{call} -> {theirs.status}")
        self.counts[call.method, route(call.path), theirs.status] += 1
        self.tried.add((call.method, route(call.path), call.version))
        if call.method in ("PUT", "POST") and re.match("/allocations|/reshaper", call.path):
            self._forget_empty_consumers()
        return theirs, ours

    def call(self, *call):
        """The answer, on which both must agree unless Placement has a known bug there."""
        theirs, ours = self.send(call := calls.Call(*call))
        if call[:2] == ("POST", "/resource_providers") and max(theirs.status, ours.status) < 300:
            theirs, ours = self._made(call, self.real.url, theirs), self._made(call, self.url, ours)
        for name in set(FORGOTTEN_HEADERS) - theirs.headers.keys():
            ours.headers.pop(name, None)
        if theirs.status == 500:
            # Placement has changed nothing, so we must refuse a write too, but as a bad call.
            if ours.status >= 500 or (call.method != "GET" and ours.status < 400):
                raise Difference(f"Placement fails, and we answer {ours}")
        elif essence(theirs) != essence(ours):
            sorted_bodies = (each._replace(body=ordered(each.body)) for each in (theirs, ours))
            if bug := placement_bugs.explaining(call, *sorted_bodies):
                self.excused[bug.__name__] += 1
                return ours
            same(essence(theirs), essence(ours), ours.body if ours.status >= 400 else "")
        return theirs

    def _made(self, call, url, answer):
        """A provider whose UUID the service made up is deleted again, and the UUID is blanked."""
        if "uuid" in call.body:
            return answer
        path = urlsplit(answer.headers["location"]).path
        calls.must(url, "DELETE", path)
        made_up = str(uuid.UUID(path.rpartition("/")[2]))
        return calls.Answer(*json.loads(json.dumps(answer).replace(made_up, "UUID")))

    def _forget_empty_consumers(self):
        """Placement keeps a new consumer that got nothing, and then refuses its first claim."""
        with self._tables.connect() as db:
            db.exec_driver_sql(
                "DELETE FROM consumers WHERE uuid NOT IN (SELECT consumer_id FROM allocations)"
            )


def route(path):
    parts = urlsplit(path).path.split("/")
    return "/".join("*" if index and index % 2 == 0 else part for index, part in enumerate(parts))


def essence(answer):
    """What a caller can rely on."""
    headers = {name: answer.headers.get(name) for name in HEADERS}
    headers |= {name: name in answer.headers for name in VARYING_HEADERS}
    headers["location"] = urlsplit(headers["location"] or "").path
    headers["allow"] = sorted((headers["allow"] or "").split(", "))
    body = answer.body
    if answer.status >= 400 and isinstance(body, dict):
        [error] = body["errors"]
        texts = [text for text in TEXTS if text in error["detail"]]
        body = error | {"detail": texts, "request_id": "request_id" in error}
    elif answer.status >= 400:
        body = [text for text in TEXTS if text in body]
    return {"status": answer.status, "body": ordered(body), "headers": headers}


def ordered(value):
    if isinstance(value, dict):
        if "capacity" in value:
            value = value | {"capacity": min(value["capacity"], LARGEST_CAPACITY)}
        return {key: ordered(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return sorted(map(ordered, value), key=json.dumps)
    return value


def same(theirs, ours, note=""):
    if theirs != ours:
        raise Difference("\n".join([*list(differences(theirs, ours))[:8], str(note)]))


def differences(theirs, ours, at=""):
    if theirs == ours:
        return
    if isinstance(theirs, dict) and isinstance(ours, dict):
        for key in theirs | ours:
            sides = (each.get(key, "nothing") for each in (theirs, ours))
            yield from differences(*sides, f"{at}/{key}")
    elif isinstance(theirs, list) and isinstance(ours, list):
        yield f"{at}: only Placement has {[each for each in theirs if each not in ours]}"
        yield f"{at}: only we have {[each for each in ours if each not in theirs]}"
        yield f"{at}: Placement has {len(theirs)} items, and we have {len(ours)}"
    else:
        yield f"{at}: Placement has {theirs!r}, and we have {ours!r}"
