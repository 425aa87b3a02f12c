"""Which agent may serve a host, since two machines can be given one name.

An agent has a secret for each host, its identity. It stores the next one before it registers and
presents both, so neither a crash nor a lost reply leaves it without the one that the ledger has.
Its location tells a restart from a copy of its state, whose identity is at first just as good.
"""

import hashlib
from collections.abc import Sequence

from reserver.model.messages.orders import Report
from reserver.model.rules import quarantine
from reserver.model.states import MIGRATING
from reserver.model.storage.records import ClaimRecord, HostRecord

ANY = "any"  # a host's identity from a fence until the next registration

_MAY_RUN = ("starting", "running", "stopping", *MIGRATING)
_HAS_GUEST = ("prepared", *_MAY_RUN, "stopped")


def digest(identity: str | None) -> str | None:
    """What the ledger stores, so that neither a backup nor a database's log has the secret."""
    return identity and hashlib.sha256(identity.encode()).hexdigest()


def serves(host: HostRecord, report: Report) -> bool:
    """Whether the report is from the agent that last registered the host."""
    known = host.identity in (None, ANY, digest(report.identity))
    return known and host.location == report.location and not awaits_new_name(host)


def has_identity(host: HostRecord, report: Report) -> bool:
    if host.identity is None:
        return report.identity == host.epoch  # all that release 0.1.0 left in the agent's state
    return host.identity in (digest(report.identity), digest(report.next_identity))


def resumes(host: HostRecord, report: Report) -> bool:
    """Whether the host's own agent registers again from the same state, which needs no check."""
    if awaits_new_name(host):  # Its guests have to be given that name.
        return False
    if report.location is None:  # an agent of release 0.1.0
        return host.agent is not None and serves(host, report)
    if host.location is None:  # It has been upgraded. A copy of its state would run no guest.
        states = {each.state for each in report.guests}
        return has_identity(host, report) and (not states or bool(states & {*quarantine.ACTIVE}))
    return has_identity(host, report) and host.location == report.location


def awaits_new_name(host: HostRecord) -> bool:
    """Whether it was renamed, and no agent has registered it since."""
    return host.former_name is not None and host.agent is None


def shows_a_guest(report: Report, claims: Sequence[ClaimRecord]) -> bool:
    shown = {each.claim for each in report.guests if each.state != "missing"}
    return any(each.id in shown for each in claims)


def lacks_the_guests(host: HostRecord, report: Report, claims: Sequence[ClaimRecord]) -> bool:
    """Whether the host's guests may be on another machine, so that this would start them again.

    `claims` are those that the host's agent has been sent. The better the agent's other evidence
    is, the less its hypervisor has to show.
    """
    here = host.location == report.location
    if host.fenced or host.identity == ANY:
        return False  # the operator has said that the host is off
    if host.unreported and (report.identity or here):
        return False  # a restored ledger has an old identity, and starts nothing by itself
    if awaits_new_name(host) and here and has_identity(host, report):
        return False  # it is the same agent, whose last guest may just have migrated
    if host.agent is None and host.identity is None:
        return False  # no agent has ever had the host
    # A guest that is yet to be adopted is still reported as foreign, and its order starts nothing.
    claims = [each for each in claims if (each.state, each.purpose) != ("running", "adopt")]
    may_run = [each for each in claims if each.state in _MAY_RUN and not each.quarantine]
    if has_identity(host, report) or awaits_new_name(host):
        made = (each for each in claims if (each.state, each.purpose) != ("prepared", "receive"))
        expected = [each for each in made if each.state in _HAS_GUEST]
    elif here and not report.identity:
        expected = [each for each in may_run if each.state == "running"]  # it has lost its journal
    else:
        # An old identity is a copy's. A copy of a machine has the guests too, but they do not run.
        enough = ("running",) if report.identity and host.identity else _HAS_GUEST
        shown = {each.claim for each in report.guests if each.state in enough}
        if any(each.id not in shown for each in may_run):
            return True
        expected = list(claims)
    return bool(expected) and not shows_a_guest(report, claims)
