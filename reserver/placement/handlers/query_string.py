"""Reads the request groups of a query string. Callers match on the texts of these errors.

`version` is the microversion's second number, such as 36 for 1.36.
"""

import re
from collections.abc import Iterable

from oslo_utils.uuidutils import is_uuid_like
from webob.multidict import MultiDict

from reserver.errors import BadInput
from reserver.model.specs.request import Resources
from reserver.scheduler.layouts.query import CandidateQuery, Condition, RequestGroup
from reserver.worker.external import errors

_GROUP_KEY = re.compile("(resources|required|member_of|in_tree)(.*)")
_INVALID = "Invalid query string parameters: "
_ANY_TRAIT = "in:HW_CPU_X86_VMX,CUSTOM_MAGIC"
_MOST_DIGITS = 18


def candidate_query(params: MultiDict, version: int) -> CandidateQuery:
    """The keys must have passed the microversion's schema."""
    limit, policy = (next(iter(params.getall(key)), None) for key in ("limit", "group_policy"))
    if limit is not None and not re.fullmatch("[1-9][0-9]*\n?", limit):
        raise BadInput(f"{_INVALID}'limit' must be a whole number above 0. Got: {limit}")
    root_traits = _root_traits(params.getall("root_required"))
    subtrees = tuple(map(_subtree, params.getall("same_subtree")))
    suffixes = dict.fromkeys(found[2] for key in params if (found := _GROUP_KEY.match(key)))
    groups = {suffix: request_group(params, version, suffix) for suffix in suffixes}
    if version >= 36:
        _check_subtrees(groups, frozenset().union(*subtrees))
    else:
        _check_all_have_resources(groups)
    _check_conflicts(groups)
    if not policy and sum(map(bool, groups)) > 1:
        raise BadInput(
            'The "group_policy" parameter is required when specifying more than one '
            '"resources{N}" parameter.'
        )
    most = int(limit[:_MOST_DIGITS]) if limit else None
    return CandidateQuery(groups, policy == "isolate", subtrees, root_traits, version >= 29, most)


def request_group(params: MultiDict, version: int, suffix: str = "") -> RequestGroup:
    """Of a repeated key that cannot be combined, the last value counts."""
    resources = [_resources(each) for each in params.getall(f"resources{suffix}")] or [{}]
    required = params.getall(f"required{suffix}")
    traits = _all(_traits(each, version) for each in (required if version >= 39 else required[-1:]))
    aggregates = _aggregates(params.getall(f"member_of{suffix}"), version, suffix)
    trees = [None, *map(_tree, params.getall(f"in_tree{suffix}"))]
    return RequestGroup(resources[-1], traits, aggregates, trees[-1])


def _resources(text: str) -> Resources:
    resources = {}
    for item in text.split(","):
        if item.count(":") != 1:
            raise BadInput(
                "Badly formed resources parameter. Expected resources query string parameter in "
                "form: ?resources=VCPU:2,MEMORY_MB:1024. "
                f"Got: {item if text.strip() else 'empty string'}."
            )
        name, amount = item.split(":")
        lead = f"Requested resource {name}"
        try:
            resources[name] = int(amount)
        except ValueError:
            raise BadInput(f"{lead} expected positive integer amount. Got: {amount}.") from None
        if resources[name] < 1:
            raise BadInput(f"{lead} requires amount >= 1. Got: {resources[name]}.")
    return resources


def _traits(text: str, version: int) -> Condition:
    is_choice = text.startswith("in:")
    names = [each.strip() for each in text.removeprefix("in:").split(",")]
    forbidden = frozenset(each.lstrip("!") for each in names if each.startswith("!"))
    form = _ANY_TRAIT if is_choice else f"HW_CPU_X86_VMX,{'!' * (version >= 22)}CUSTOM_MAGIC"
    expected = f"{_INVALID}Expected 'required' parameter value of the form: {form}."
    choice = f"{_INVALID}The format '{_ANY_TRAIT}'"
    if is_choice and version < 39:
        raise BadInput(f"{choice} only supported since microversion 1.39. Got: {text}")
    if "" in names or "" in forbidden:
        raise BadInput(f"{expected} Got an empty trait in: {text}")
    if forbidden and is_choice:
        raise BadInput(f"{choice} does not support forbidden traits. Got: {text}")
    if forbidden and version < 22:
        raise BadInput(f"{expected} Got: {text}")
    required = [names] if is_choice else [[each] for each in names if not each.startswith("!")]
    return Condition(tuple(map(frozenset, required)), forbidden)


def _aggregates(texts: list[str], version: int, suffix: str) -> Condition:
    if len(texts) > 1 and version < 24:
        raise BadInput(f"Multiple member_of{suffix} parameters are not supported")
    condition = _all(map(_membership, texts))
    if condition.forbidden and version < 32:
        raise BadInput(
            f"Forbidden member_of{suffix} parameters are not supported in the specified "
            "microversion"
        )
    return condition


def _membership(text: str) -> Condition:
    listed = text.removeprefix("!")
    if "," in listed and not listed.startswith("in:"):
        raise BadInput(
            "Multiple values for 'member_of' must be prefixed with the 'in:' or '!in:' keyword "
            f"using the valid microversion. Got: {text}"
        )
    uuids = listed.removeprefix("in:").split(",")
    for each in uuids:
        if not is_uuid_like(each):
            raise BadInput(
                f"{_INVALID}Expected 'member_of' parameter to contain valid UUID(s). Got: {each}"
            )
    named = frozenset(uuids)
    return Condition(forbidden=named) if text.startswith("!") else Condition((named,))


def _all(conditions: Iterable[Condition]) -> Condition:
    whole = Condition()
    for each in conditions:
        whole = Condition(whole.required + each.required, whole.forbidden | each.forbidden)
    return whole


def _tree(text: str) -> str:
    if not is_uuid_like(text.strip()):
        raise BadInput(
            f"{_INVALID}Expected 'in_tree' parameter to be a format of uuid. Got: {text}"
        )
    return text.strip()


def _root_traits(texts: list[str]) -> Condition:
    if len(texts) > 1:
        once = BadInput("Query parameter 'root_required' may be specified only once.")
        raise errors.coded(once, errors.QUERY_DUPLICATE_KEY)
    traits = _all(_traits(each, version=35) for each in texts)  # it never takes "in:"
    if both := traits.forbidden.intersection(frozenset().union(*traits.required)):
        raise _bad_value(
            "Conflicting required and forbidden traits found in root_required: "
            + ", ".join(sorted(both))
        )
    return traits


def _subtree(text: str) -> frozenset[str]:
    suffixes = frozenset(each.strip() for each in text.split(","))
    if "" in suffixes:
        raise _bad_value("Empty string (unsuffixed group) can not be specified in `same_subtree`")
    return suffixes


def _check_subtrees(groups: dict[str, RequestGroup], named: frozenset[str]) -> None:
    resourceless = {suffix for suffix, group in groups.items() if not group.resources}
    if len(resourceless) == len(groups):
        none = BadInput("There must be at least one resources or resources[$S] parameter.")
        raise errors.coded(none, errors.QUERY_MISSING_VALUE)
    if loose := sorted(resourceless - named):
        raise _bad_value(
            "Resourceless suffixed group request should be specified in `same_subtree` query "
            f"param: bad group(s) - {loose}."
        )
    if unknown := sorted(named.difference(groups)):
        raise _bad_value(
            f"Real suffixes should be specified in `same_subtree`: {unknown} not found in "
            f"{list(groups)}."
        )


def _check_all_have_resources(groups: dict[str, RequestGroup]) -> None:
    empty = {suffix: group for suffix, group in groups.items() if not group.resources}
    traits = [f"required{suffix}" for suffix, each in empty.items() if each.traits.required]
    aggregates = [f"member_of{suffix}" for suffix, each in empty.items() if each.aggregates.names]
    for kind, keys, gap in ("traits", traits, "  "), ("member_of", aggregates, " "):
        if keys:
            raise BadInput(
                f"All {kind} parameters must be associated with resources.{gap}"
                f"Found the following orphaned {kind} keys: {', '.join(keys)}"
            )
    if empty:
        raise BadInput("All request groups must specify resources.")
    if not groups:
        raise BadInput("At least one request group (`resources` or `resources{$S}`) is required.")


def _check_conflicts(groups: dict[str, RequestGroup]) -> None:
    conflicts = sorted(
        f"required{suffix}: ({', '.join(sorted(choice))})"
        for suffix, group in groups.items()
        for choice in group.traits.required
        if choice <= group.traits.forbidden
    )
    if conflicts:
        raise BadInput(
            "Conflicting required and forbidden traits found in the following traits keys: "
            + ", ".join(conflicts)
        )


def _bad_value(message: str) -> BadInput:
    return errors.coded(BadInput(message), errors.QUERY_BAD_VALUE)
