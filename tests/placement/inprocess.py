"""Placement's API on a ledger, with no server, and the calls that Nova makes to it."""

import uuid
from typing import Any, NamedTuple

import webob

from reserver.placement.routes import Api
from reserver.worker.housekeeping import audit


def uuid_of(name):
    """Tests name providers, consumers and groups by words."""
    return str(uuid.uuid5(uuid.NAMESPACE_OID, name))


class Reply(NamedTuple):
    status: int
    body: Any

    @property
    def detail(self):
        return self.body["errors"][0]["detail"]

    @property
    def code(self):
        return self.body["errors"][0]["code"]


def stamp(group, policy="anti-affinity", most=1, members=()):
    listed = {"_group_members": [uuid_of(each) for each in members]} if members else {}
    return {f"_group_{policy}_{most}": [uuid_of(group)], **listed}


class Cloud:
    def __init__(self, ledger):
        self.ledger, self.api = ledger, Api(ledger, lambda *_: None)
        self.request_id = None  # the global one, for the calls that follow

    def call(self, method, path, body=None, version=37, **environ):
        headers = {"OpenStack-API-Version": f"placement 1.{version}"}
        environ.setdefault("openstack.global_request_id", self.request_id)
        request = webob.Request.blank(path, environ, method=method, headers=headers)
        if body is not None:
            request.content_type, request.json = "application/json", body
        response = request.get_response(self.api)
        return Reply(response.status_int, response.json if response.body else None)

    def must(self, *args, **kwargs):
        reply = self.call(*args, **kwargs)
        assert reply.status < 300, reply
        return reply.body

    def provider(self, name, parent=None, traits=(), **totals):
        body = {"name": name, "uuid": uuid_of(name)}
        self.must("POST", "/resource_providers", body | _parent(parent))
        self.put(name, "inventories", {each: {"total": n} for each, n in totals.items()})
        if traits:
            self.put(name, "traits", list(traits))

    def put(self, provider, part, value):
        at = f"/resource_providers/{uuid_of(provider)}"
        generation = self.must("GET", at)["generation"]
        body = {part: value, "resource_provider_generation": generation}
        return self.call("PUT", f"{at}/{part}", body)

    def place(self, provider, name=None, parent=None):
        body = {"name": name or provider} | _parent(parent)
        return self.call("PUT", f"/resource_providers/{uuid_of(provider)}", body)

    def candidates(self, query):
        return self.must("GET", f"/allocation_candidates?{query}")["allocation_requests"]

    def usages(self, provider):
        return self.must("GET", f"/resource_providers/{uuid_of(provider)}/usages")["usages"]

    def consumer(self, name):
        """A body that would write again what the consumer holds."""
        found = self.must("GET", f"/allocations/{uuid_of(name)}")
        return {"project_id": "p", "user_id": "u", "consumer_generation": None} | found

    def claim(self, name, held, stamp=None):
        """As Nova's scheduler does. `held` is resources by provider, or one for 1 VCPU."""
        allocations = _allocations(held)
        body = self.consumer(name) | {"allocations": allocations}
        body["mappings"] = {"": list(allocations)} | (stamp or {})
        return self.call("PUT", f"/allocations/{uuid_of(name)}", body, version=36)

    def evacuate(self, name, held):
        """Nova adds the new host to what the server holds, and drops the mappings."""
        body = self.consumer(name)
        body["allocations"] |= _allocations(held)
        return self.call("PUT", f"/allocations/{uuid_of(name)}", body, version=36)

    def hand_over(self, giver, receiver):
        given = self.consumer(giver)
        body = {
            uuid_of(giver): given | {"allocations": {}},
            uuid_of(receiver): self.consumer(receiver) | {"allocations": given["allocations"]},
        }
        return self.call("POST", "/allocations", body, version=28)

    def delete(self, name):
        return self.call("DELETE", f"/allocations/{uuid_of(name)}", version=0)

    def findings(self):
        return [each.kind for each in audit.audit(self.ledger, fix=False).findings]


def _parent(name):
    return {"parent_provider_uuid": name and uuid_of(name)}


def _allocations(held):
    by_provider = {held: {"VCPU": 1}} if isinstance(held, str) else held
    return {uuid_of(name): {"resources": each} for name, each in by_provider.items()}
