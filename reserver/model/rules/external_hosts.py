"""Nova keeps an external host's providers, so most host commands refuse it, and say what to do."""

import shlex
from collections.abc import Iterable

from reserver.errors import Refused
from reserver.model.backends import EXTERNAL
from reserver.model.storage.records import HostRecord

_SERVICE = "`openstack compute service set {flag} {host} nova-compute`"
_INSTEAD = {
    "disable": "run " + _SERVICE.replace("{flag}", "--disable"),
    "enable": "run " + _SERVICE.replace("{flag}", "--enable"),
    "fence": "once it is surely off, run " + _SERVICE.replace("{flag}", "--down"),
    "unfence": "run " + _SERVICE.replace("{flag}", "--up"),
    "evacuate": "move its servers with `openstack server migrate` or, if it is down, with "
    "`openstack server evacuate`",
    "delete": "run `openstack compute service delete`, or else "
    "`openstack resource provider delete {uuid}`",
    "rename": "its name follows that of its root provider, which nova-compute chooses",
    "change": "set traits with `openstack resource provider trait set`, and aggregates with "
    "`openstack aggregate add host`",
    "import over": "leave it out, or import its Placement with --external",
}
# A pool has no compute service.
_INSTEAD_FOR_POOL = "change it with the `openstack resource provider` commands, as {uuid}"


def refuse(hosts: Iterable[HostRecord], verb: str) -> None:
    for host in hosts:
        if host.backend == EXTERNAL:
            noun, instead = (
                ("pool", _INSTEAD_FOR_POOL) if host.is_pool else ("host", _INSTEAD[verb])
            )
            instead = instead.format(host=shlex.quote(host.id), uuid=host.uuid)
            raise Refused(
                f"{host.id!r} is an external {noun}, so Reserver does not {verb} it: {instead}"
            )
