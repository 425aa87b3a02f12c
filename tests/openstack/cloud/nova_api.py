"""A stand-in for the parts of Nova 34's API, and of Keystone's, that the audit reads.

Give it to `stand_ins.serving`. Tests name things by words, as in tests.placement.inprocess.
"""

import datetime
import itertools
import json
import urllib.parse

from tests.placement.inprocess import uuid_of

PASSWORD, TOKEN = "correct-horse", "gAAAAA-secret-token"
_MOVING = {
    "RESIZE": lambda s: s["task"] in ("resize_prep", "resize_migrating", "resize_finish"),
    "VERIFY_RESIZE": lambda s: s["state"] == "resized",
    "MIGRATING": lambda s: s["task"] == "migrating",
}


class Fault(Exception):
    """Its arguments are a status and a message."""


class NovaApi:
    def __init__(self, now=lambda: 0):
        self.now, self.max_limit = now, 2
        self.nodes, self.servers, self.migrations, self.groups = {}, {}, [], set()
        self.down = set()  # cells
        self.is_admin, self.catalog = True, ["compute"]
        self.calls = []  # the path and query of each
        self.intercept = lambda path, query: None  # It may give a reply to send instead.

    def hypervisor(self, name, cell="cell1", service=None, deleted_service=False):
        service = None if deleted_service else service or f"{name}-service"
        self.nodes[name] = {"id": uuid_of(name), "name": name, "cell": cell, "service": service}

    def server(self, name, node=None, state="active", task=None, **more):
        """A server on no host is in cell0, unless it is still a build request."""
        cell = self.nodes[node]["cell"] if node else None if state == "building" else "cell0"
        fields = {"node": node, "state": state, "task": task, "cell": cell, "updated": self.now()}
        usual = {"id": uuid_of(name), "project": "p", "mapped": True}
        self.servers[uuid_of(name)] = usual | fields | more

    def migration(self, name, server, source, status, kind="migration", **more):
        record = {"uuid": uuid_of(name), "server": uuid_of(server), "source": source}
        record |= {"status": status, "kind": kind, "cell": self.nodes[source]["cell"]}
        self.migrations.append(record | {"number": len(self.migrations), "hidden": False} | more)

    def __call__(self, request, body):
        url = urllib.parse.urlsplit(request.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        self.calls.append((url.path, query))
        if reply := self.intercept(url.path, query):
            return reply
        if url.path == "/v3/auth/tokens":
            return self._log_in(request, json.loads(body))
        assert request.command == "GET"
        if request.headers["X-Auth-Token"] != TOKEN:
            return reply_with(401, {"error": {"code": 401}}, None)
        version = request.headers["OpenStack-API-Version"].removeprefix("compute ")
        try:
            return reply_with(200, self._route(url.path, query, int(version[2:])), version)
        except Fault as fault:
            status, message = fault.args
            name = {403: "forbidden", 404: "itemNotFound"}.get(status, "computeFault")
            return reply_with(status, {name: {"code": status, "message": message}}, version)

    def _log_in(self, request, body):
        if body["auth"]["identity"]["password"]["user"]["password"] != PASSWORD:
            return reply_with(401, {"error": {"message": json.dumps(body)}}, None)
        url = f"http://{request.headers['Host']}/v2.1"
        endpoints = [{"interface": "public", "region_id": "one", "url": url}]
        catalog = [{"type": each, "endpoints": endpoints} for each in self.catalog]
        token = {"expires_at": "2999-01-01T00:00:00Z", "catalog": catalog, "methods": []}
        return 201, [("X-Subject-Token", TOKEN)], json.dumps({"token": token}).encode()

    def _route(self, path, query, minor):
        match path.split("/")[1:]:
            case ["v2.1", "servers"] | ["v2.1", "servers", "detail"]:
                return {"servers": self._list_servers(query)}
            case ["v2.1", "servers", id]:
                return {"server": self._show_server(id, minor)}
            case ["v2.1", "os-hypervisors", "detail"]:
                self._needs_every_cell()
                page = self._page(self.nodes.values(), "id", query)
                return {"hypervisors": [_hypervisor(each) for each in page if each["service"]]}
            case ["v2.1", "os-hypervisors", id]:
                return {"hypervisor": self._show_hypervisor(id, query)}
            case ["v2.1", "os-migrations"]:
                return {"migrations": self._list_migrations(query, minor)}
            case ["v2.1", "os-server-groups", id]:
                if id not in map(uuid_of, self.groups) or not self.is_admin:
                    raise Fault(404, f"Instance group {id} could not be found.")
                return {"server_group": {"id": id}}
        raise Fault(404, "The resource could not be found.")

    def _list_servers(self, query):
        status, found = query["status"], self._reachable(self.servers.values())
        if status == "DELETED" and not self.is_admin:
            raise Fault(403, "Only administrators may list deleted instances")
        wanted = _MOVING.get(status, lambda each: each["state"] == "deleted")
        found = [s for s in found if wanted(s) and query.get("uuid", s["id"]) == s["id"]]
        found = [each for each in found if "all_tenants" in query or each["project"] == "admin"]
        return [_server(each) for each in self._page(found, "id", query)]

    def _show_server(self, id, minor):
        server, missing = self.servers.get(id), Fault(404, f"Instance {id} could not be found.")
        if server is None or not server["mapped"]:
            raise missing
        if server["cell"] in self.down:
            if minor < 69:
                raise Fault(500, "Unexpected API Error.")
            if server.get("queued_for_delete"):
                raise missing
            return {"id": id, "status": "UNKNOWN", "tenant_id": server["project"]}
        if server["state"] == "deleted" or not self.is_admin:
            raise missing
        return _server(server)

    def _show_hypervisor(self, id, query):
        (node,) = (each for each in self.nodes.values() if each["id"] == id)
        if node["cell"] in self.down:
            raise Fault(500, "Unexpected API Error.")
        nodes = {name for name, each in self.nodes.items() if each["service"] == node["service"]}
        here = (s for s in self.servers.values() if s["node"] in nodes and s["state"] != "deleted")
        servers = [{"uuid": each["id"], "name": "server"} for each in here]
        listed = servers and query.get("with_servers") == "true"
        return _hypervisor(node) | ({"servers": servers} if listed else {})

    def _list_migrations(self, query, minor):
        # A server's migrations are deleted with it.
        alive = {id for id, each in self.servers.items() if each["state"] != "deleted"}
        found = [
            each
            for each in self._reachable(reversed(self.migrations))
            if each["server"] in alive
            and query.get("instance_uuid", each["server"]) == each["server"]
            and query.get("host") in (None, self.nodes[each["source"]]["service"])
        ]
        if minor < 59:
            self._needs_every_cell()
        else:
            found = {each["uuid"]: each for each in self._page(found, "uuid", query)}.values()
        return [_migration(each, minor) for each in found if not each["hidden"]]

    def _needs_every_cell(self):
        if self.down - {"cell0"}:
            raise Fault(500, "Unexpected API Error.")

    def _reachable(self, records):
        return [each for each in records if each["cell"] not in self.down]

    def _page(self, records, key, query):
        if marker := query.get("marker"):
            after = itertools.dropwhile(lambda each: each[key] != marker, records)
            records = [each for each in after if each[key] != marker]
        return list(records)[: self.max_limit]


def reply_with(status, body, version="2.59"):
    headers = [("OpenStack-API-Version", f"compute {version}")] if version else []
    return status, [("Content-Type", "application/json"), *headers], json.dumps(body).encode()


def _hypervisor(node):
    service = {"host": node["service"]}
    return {"id": node["id"], "hypervisor_hostname": node["name"], "service": service}


def _server(server):
    updated = datetime.datetime.fromtimestamp(server["updated"], datetime.UTC)
    return {
        "id": server["id"],
        "tenant_id": server["project"],
        "updated": updated.strftime("%Y-%m-%dT%H:%M:%SZ"),
        "OS-EXT-SRV-ATTR:hypervisor_hostname": server["node"],
        "OS-EXT-STS:vm_state": server["state"],
        "OS-EXT-STS:task_state": server["task"],
    }


def _migration(record, minor):
    return {
        "instance_uuid": record["server"],
        "status": record["status"],
        "migration_type": record["kind"],
        "source_node": record["source"],
        "created_at": f"2026-01-01T00:00:{record['number']:02}.000000",
    } | ({"uuid": record["uuid"]} if minor >= 59 else {})
