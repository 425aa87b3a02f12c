"""Allocation candidates, and the providers that could serve a request group."""

import logging
from collections.abc import Sequence

import webob

from reserver.errors import BadInput
from reserver.placement import candidate_writer, schemas
from reserver.placement.call import Call, decide
from reserver.placement.handlers import query_string
from reserver.scheduler.layouts.listing import list_candidates
from reserver.scheduler.layouts.query import RequestGroup
from reserver.worker.external.fleet import ExternalFleet
from reserver.worker.external.names import CLASSES, TRAITS

LOG = logging.getLogger(__name__)


def index(call: Call) -> webob.Response:
    call.query(schemas.candidate_query)
    query, cache = query_string.candidate_query(call.request.GET, call.version), call.cache
    groups = (RequestGroup(traits=query.root_traits), *query.groups.values())
    _check_names(call, groups)
    with cache.current() as trees:
        candidates, cut_short = list_candidates(trees, query, cache.rng)
    chunks = candidate_writer.answer(candidates, query, call.version)
    if not candidates:
        call.failures.no_candidate(call.origin, query, call.request.query_string)
    if cut_short:
        LOG.warning(
            "the search for allocation candidates reached its bound, and gave the first %d",
            len(candidates),
        )
    return call.dated(webob.Response(app_iter=chunks, content_type="application/json"))


def able_providers(call: Call) -> set[str] | None:
    """The UUIDs that pass a provider list's filters on resources, traits and aggregates, if any."""
    if {"resources", "required", "member_of"}.isdisjoint(call.request.GET):
        return None
    params = call.request.GET.copy()
    for key in {"resources", "in_tree"} & set(params):
        params[key] = params[key]  # here the earlier values are not even checked
    group = query_string.request_group(params, call.version)
    lead = 'Invalid trait(s) in "required" parameter: '
    _check_names(call, [group], lead)
    with call.cache.current() as trees:
        return set(trees.providers_for(group))


def _check_names(call: Call, groups: Sequence[RequestGroup], lead: str = "") -> None:
    """A query with only standard names needs no connection to the ledger for this."""
    standard = (
        each.resources.keys() <= CLASSES.keys() and each.traits.names <= TRAITS.keys()
        for each in groups
    )
    if not all(standard):
        decide(call, lambda fleet: _check_registered(fleet, groups, lead))


def _check_registered(fleet: ExternalFleet, groups: Sequence[RequestGroup], lead: str) -> None:
    for group in groups:
        if unknown := fleet.classes.unknown(group.resources):
            raise BadInput(
                "Invalid resource class in resources parameter: "
                f"No such resource class {unknown[0]}."
            )
        if unknown := fleet.traits.unknown(sorted(group.traits.names)):
            raise BadInput(f"{lead}No such trait(s): {unknown[0]}.")
