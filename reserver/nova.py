"""A filter for Nova's scheduler that tells the ledger each server's group.

It runs in Nova's environment, so it imports only Nova and the standard library. Nova sends the
chosen allocation candidate back as its claim, so what is written into the candidate's `mappings`
reaches the write that guards capacity. Placement itself accepts these entries and ignores them.
"""

from typing import Any

from nova import conf, context, exception, objects
from nova.scheduler import filters
from nova.scheduler.client import report

# The most hosts that one request of an affinity group claims on, if it finds no other member.
MAX_CLAIMS = 32
# Nova takes any number for max_server_per_host, but the stamp has room for nine digits.
_MAX_PER_HOST = 999_999_999

Candidate = dict[str, Any]


class GroupFilter(filters.BaseHostFilter):
    """Passes every host, and stamps the server group on its allocation candidates."""

    def __init__(self) -> None:
        # A later filter might replace the lists of candidates that `filter_all` leaves.
        name = type(self).__name__
        if name in conf.CONF.filter_scheduler.enabled_filters[:-1]:
            raise ValueError(f"{name} must come last in [filter_scheduler] enabled_filters.")

    def host_passes(self, host_state: Any, spec_obj: Any) -> bool:
        if _is_guarded(host_state, spec_obj):
            stamp = _stamp(spec_obj.instance_group)
            host_state.allocation_candidates = [
                each | {"mappings": each["mappings"] | stamp}
                for each in host_state.allocation_candidates
            ]
        return True

    def filter_all(self, filter_obj_list: Any, spec_obj: Any) -> list[Any]:
        hosts = list(super().filter_all(filter_obj_list, spec_obj))
        guarded = [host for host in hosts if _is_guarded(host, spec_obj)]
        group = spec_obj.instance_group
        # Once Nova knows the group's host, its own filter passes no other.
        if guarded and group.policy == "affinity" and not group.hosts:
            search = _AffinitySearch(group.uuid, spec_obj.instance_uuid)
            for host in guarded:
                host.allocation_candidates = _Candidates(host, search)
        return hosts


def _is_guarded(host_state: Any, spec_obj: Any) -> bool:
    group = spec_obj.instance_group
    return (
        group is not None
        and "uuid" in group  # Very old request specs lack it.
        and group.policy in ("affinity", "anti-affinity")
        # One of Nova's hosts serves many Ironic nodes, and the ledger sees each node as a host.
        and host_state.hypervisor_type != "ironic"
    )


def _stamp(group: Any) -> dict[str, list[str]]:
    most = min(group.rules.get("max_server_per_host", 1), _MAX_PER_HOST)
    stamp = {f"_group_{group.policy}_{most}": [group.uuid]}
    if group.members:
        stamp["_group_members"] = group.members
    return stamp


class _AffinitySearch:
    """One server's way down Nova's sorted hosts, while Nova knows no host of its affinity group.

    Nova answers a refused claim by trying the next host, so a server that lost the race for its
    group would try every host that outweighs the winner's. To pass only a few hosts would take
    the choice from Nova's weighers, and racing members of different flavors would not see the same
    few. So every host passes, and after a refusal the search asks where the winner is.
    """

    def __init__(self, group: str, server: str) -> None:
        self._group, self._server = group, server
        self._tried: set[str] = set()
        self._may_have_lost = False
        self._has_won = False
        self._winners_providers: set[str] = set()

    def note_claim(self, provider: str) -> None:
        self._tried.add(provider)
        self._may_have_lost = True

    def is_worth_a_claim(self, provider: str) -> bool:
        if self._may_have_lost and not (self._has_won or self._winners_providers):
            self._may_have_lost = False
            self._look_up_winner()
        if self._has_won:  # Nova is now choosing alternates.
            return True
        if self._winners_providers:
            return provider in self._winners_providers
        return len(self._tried) < MAX_CLAIMS

    def _look_up_winner(self) -> None:
        admin, placement = context.get_admin_context(), report.report_client_singleton()
        # This method logs a failure, and then answers as if there were no allocations.
        if placement.get_allocations_for_consumer(admin, self._server):
            self._has_won = True
            return
        try:
            # The winner may have joined the group after this request's copy was made.
            members = objects.InstanceGroup.get_by_uuid(admin, self._group).members
        except exception.InstanceGroupNotFound:
            return
        for member in members:
            if member != self._server and (
                allocations := placement.get_allocations_for_consumer(admin, member)
            ):
                self._winners_providers = set(allocations)
                return


class _Candidates(list[Candidate]):
    """A host's candidates. Nova skips the host if they are false, and else claims the first.

    Nothing else of a filter's runs between two claims. If Nova stops reading the list in this way,
    a losing server is slow to find its group, but the ledger still guards each claim.
    """

    def __init__(self, host_state: Any, search: _AffinitySearch) -> None:
        super().__init__(host_state.allocation_candidates)
        self._provider, self._search = host_state.uuid, search

    def __bool__(self) -> bool:
        return len(self) > 0 and self._search.is_worth_a_claim(self._provider)

    def __getitem__(self, index: Any) -> Any:
        self._search.note_claim(self._provider)
        return super().__getitem__(index)
