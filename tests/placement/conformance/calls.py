"""Calls to either service, as an administrator. Placement's environment imports this too."""

import contextlib
import http.client
import json
from typing import Any, NamedTuple
from urllib.parse import urlsplit

HEADERS = {
    "X-Auth-Token": "admin",
    "X-Roles": "admin,service",
    "Accept": "application/json",
    "Content-Type": "application/json",
}


class Call(NamedTuple):
    method: str
    path: str
    body: Any = None  # Bytes are sent as they are, and anything else as JSON.
    version: int | str = 39  # The microversion is 1.VERSION.
    headers: tuple = ()

    def __str__(self):
        body = self.body if isinstance(self.body, bytes) else json.dumps(self.body)
        shown = [self.method, self.path, f"1.{self.version}", *self.headers]
        return " ".join(map(str, shown if self.body is None else [*shown, body]))


class Answer(NamedTuple):
    status: int
    headers: dict
    body: Any


def send(url, call):
    body = call.body if isinstance(call.body, bytes | None) else json.dumps(call.body)
    headers = HEADERS | {"OpenStack-API-Version": f"placement 1.{call.version}"}
    with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=120)) as link:
        link.request(call.method, call.path, body, headers | dict(call.headers))
        response = link.getresponse()
        text = response.read().decode()
    headers = {name.lower(): response.getheader(name) for name in response.headers}
    is_json = text and "json" in headers.get("content-type", "")
    return Answer(response.status, headers, json.loads(text) if is_json else text)


def must(url, *call):
    """The body of the answer to a call that has to succeed."""
    answer = send(url, Call(*call))
    if answer.status >= 300:
        raise RuntimeError(f"{Call(*call)} was answered with {answer.status}: {answer.body}")
    return answer.body


def parents_first(providers):
    parents = {each["uuid"]: each["parent_provider_uuid"] for each in providers}

    def depth(uuid):
        return depth(parents[uuid]) + 1 if uuid else 0

    return sorted(providers, key=lambda each: depth(each["uuid"]))


def custom_names(get):
    """The path of each custom trait and resource class."""
    classes = [each["name"] for each in get("/resource_classes")["resource_classes"]]
    return [f"/resource_classes/{name}" for name in classes if name.startswith("CUSTOM_")] + [
        f"/traits/{name}" for name in get("/traits?name=startswith:CUSTOM_")["traits"]
    ]


def empty(url):
    """Delete everything that callers have made."""
    providers = must(url, "GET", "/resource_providers")["resource_providers"]
    for each in reversed(parents_first(providers)):
        path = f"/resource_providers/{each['uuid']}"
        for consumer in must(url, "GET", f"{path}/allocations")["allocations"]:
            must(url, "DELETE", f"/allocations/{consumer}")
        must(url, "DELETE", path)
    for path in custom_names(lambda path: must(url, "GET", path)):
        must(url, "DELETE", path)
