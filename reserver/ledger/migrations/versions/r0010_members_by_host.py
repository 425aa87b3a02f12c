"""Counts by host the members of the groups that are spread by rack, zone or cell."""

import collections
import json

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"

_UNLIMITED = 2**62
_instances = sa.table("instances", *map(sa.column, ("id", "spec", "charges")))
_claims = sa.table("claims", *map(sa.column, ("instance_id", "host", "domain", "state")))
_counters = sa.table(
    "counters",
    *map(sa.column, ("scope", "name")),
    *(sa.column(name, sa.BigInteger) for name in ("used", "ceiling")),
)


def upgrade() -> None:
    connection, i, c = op.get_bind(), _instances.c, _claims.c
    members = sa.select(i.id, i.spec, i.charges, c.host).where(
        c.instance_id == i.id, c.domain.is_not(None), c.state.not_in(("dropping", "dropped"))
    )
    charged: dict[str, dict[str, dict[str, int]]] = {}
    counted = set()
    for id, spec, stored, host in connection.execute(members).all():
        charges = json.loads(stored)
        group = next((scope for scope in charges if scope.startswith("group:")), None)
        if group and _spreads_by_host_too(json.loads(spec).get("group") or {}):
            scope = group.replace("group:", "apart:")
            if scope not in charges:
                charged.setdefault(id, charges).setdefault(scope, {})[host] = 1
                counted.add((id, scope, host))
    if not counted:
        return
    connection.execute(
        _instances.update().where(i.id == sa.bindparam("of")).values(charges=sa.bindparam("new")),
        [
            {"of": id, "new": json.dumps(each, ensure_ascii=False, separators=(",", ":"))}
            for id, each in charged.items()
        ],
    )
    used = collections.Counter((scope, host) for _, scope, host in counted)
    connection.execute(
        _counters.insert(),
        [{"scope": s, "name": h, "used": n, "ceiling": _UNLIMITED} for (s, h), n in used.items()],
    )


def _spreads_by_host_too(rule: dict[str, object]) -> bool:
    shares = rule.get("policy") == "anti-affinity" and rule.get("max_per_domain") not in (None, 1)
    soft = rule.get("policy") == "soft-anti-affinity"
    return rule.get("domain", "host") != "host" and (soft or shares)
