"""The queries that Placement 16.0.0 answers wrongly. doc/reference/candidates.rst lists them.

Each function says whether its bug explains why two answers to a GET differ. It is given the
query string, Placement's answer and ours.
"""

import re
from urllib.parse import parse_qsl, urlsplit

from tests.placement.conformance.caller import SHARES


def explaining(call, theirs, ours):
    """The bug that explains the difference, or None."""
    url = urlsplit(call.path)
    if call.method != "GET" or theirs.status != 200:
        return None
    bugs = {
        ("/resource_providers", 400): [stops_before_an_unknown_name],
        ("/allocation_candidates", 400): [stops_before_an_unknown_name],
        ("/allocation_candidates", 200): [
            leaks_a_sum,
            mishandles_a_group_without_resources,
            gives_shared_resources_to_one_host,
        ],
    }.get((url.path, ours.status), ())
    query = parse_qsl(url.query)
    if call.version != 39:  # only the last `required` of a group counts
        query = [(k, dict(query)[k] if k.startswith("required") else v) for k, v in query]
    return next((bug for bug in bugs if bug(query, theirs.body, ours.body)), None)


def stops_before_an_unknown_name(query, theirs, ours):
    unknown = re.search("No such (trait|resource class)", ours["errors"][0]["detail"])
    return bool(unknown) and not any(theirs.values())


def leaks_a_sum(query, theirs, ours):
    classes = _classes(query)
    shared = classes.pop("", set()) & set().union(*classes.values())
    return bool(shared) and ("group_policy", "none") not in query


def mishandles_a_group_without_resources(query, theirs, ours):
    def asks_for_some(suffix):
        keys = f"required{suffix}", f"member_of{suffix}"
        values = (value for key, value in query if key in keys and not value.startswith("!in:"))
        return any(not name.startswith("!") for each in values for name in each.split(","))

    named = {each for key, value in query if key == "same_subtree" for each in value.split(",")}
    without = named - _classes(query).keys()
    return any(f"in_tree{each}" in dict(query) or not asks_for_some(each) for each in without)


def gives_shared_resources_to_one_host(query, theirs, ours):
    classes, summaries = _classes(query), ours["provider_summaries"]
    if "" not in classes or not any(
        re.match("(resources|required|member_of).", k) for k, _ in query
    ):
        return False
    missing = list(ours["allocation_requests"])
    for each in theirs["allocation_requests"]:
        if each not in missing:
            return False
        missing.remove(each)

    def shared(candidate):
        held = candidate["allocations"]
        sharing = (uuid for uuid in held if SHARES in summaries[uuid]["traits"])
        return {name for uuid in sharing for name in held[uuid]["resources"]}

    return bool(missing) and all(classes[""] <= shared(each) for each in missing)


def _classes(query):
    """By the suffix of their request group."""
    return {
        key.removeprefix("resources"): {each.partition(":")[0] for each in value.split(",")}
        for key, value in query
        if key.startswith("resources")
    }
