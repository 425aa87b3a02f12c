"""Calls that random sequences seldom make. Each function takes the `Pair`, which is empty."""

import itertools

from tests.placement.inprocess import uuid_of

HOST, CHILD, SERVER, OTHER = map(uuid_of, ["host", "child", "server", "other"])
AT = f"/resource_providers/{HOST}"
MOST = 2**31 - 1


def host(pair):
    pair.call("POST", "/resource_providers", {"name": "host", "uuid": HOST})
    pair.call("POST", f"{AT}/inventories", {"resource_class": "VCPU", "total": 8})


def claim(amount, **more):
    held = {HOST: {"resources": {"VCPU": amount}}}
    return {"allocations": held, "project_id": "p", "user_id": "u"} | more


def _look(pair):
    for path in f"{AT}/inventories", f"{AT}/usages", f"{AT}/allocations", "/usages?project_id=p":
        pair.call("GET", path)
    for amount in 1, MOST, 2**31:
        pair.call("GET", f"/allocation_candidates?resources=VCPU:{amount}")
        pair.call("GET", f"/resource_providers?resources=VCPU:{amount}")


def extreme_inventories(pair):
    host(pair)
    for fields in [
        {"total": MOST, "allocation_ratio": 1_000_000},
        {"total": 8, "allocation_ratio": 1e-9},
        {"total": 8, "allocation_ratio": -0.1},
        {"total": 8, "reserved": 9, "allocation_ratio": 0.5},
        {"total": 8, "reserved": 12, "allocation_ratio": -1},
        {"total": 8, "min_unit": 4, "max_unit": 2},
        {"total": 100, "allocation_ratio": 0.29},
    ]:
        generation = {"resource_provider_generation": pair.call("GET", AT).body["generation"]}
        pair.call("PUT", f"{AT}/inventories/VCPU", fields | generation)
        for consumer, amount in (SERVER, MOST), (OTHER, MOST), (SERVER, 29), (OTHER, 1):
            pair.call("PUT", f"/allocations/{consumer}", claim(amount), 27)
        _look(pair)
        for consumer in SERVER, OTHER:
            pair.call("DELETE", f"/allocations/{consumer}")


def a_reshape_that_reserves_more_than_there_is(pair):
    """Only the reshaper lets this in."""
    host(pair)
    new = {"inventories": {"VCPU": {"total": 8}, "DISK_GB": {"total": 2, "reserved": 5}}}
    inventories = {HOST: new | {"resource_provider_generation": 1}}
    pair.call("POST", "/reshaper", {"inventories": inventories, "allocations": {}})
    pair.call("PUT", f"/allocations/{SERVER}", claim(1), 27)
    _look(pair)


def extreme_numbers(pair):
    host(pair)
    for number in 2.0, 2**31, 2**63, 10**30, 1e30:
        pair.call("PUT", f"/allocations/{SERVER}", claim(number), 27)
        pair.call("PUT", f"/allocations/{SERVER}", claim(1, consumer_generation=number), 28)
        pair.call("PUT", f"{AT}/traits", {"traits": [], "resource_provider_generation": number})
        for query in f"resources=VCPU:{number}", f"resources=VCPU:1&limit={number}":
            pair.call("GET", f"/allocation_candidates?{query}")
    _look(pair)


def odd_uuids(pair):
    host(pair)
    forms = [str.upper, "{{{}}}".format, "urn:uuid:{}".format, lambda each: each.replace("-", "")]
    for form in forms:
        child = {"name": "child", "uuid": form(CHILD), "parent_provider_uuid": HOST}
        pair.call("POST", "/resource_providers", child)
        pair.call("DELETE", f"/resource_providers/{CHILD}")
        pair.call("PUT", f"/allocations/{form(SERVER)}", claim(1), 27)
        pair.call("GET", f"/allocations/{form(SERVER)}")
    for consumer in SERVER.upper(), "-" * 36, "a" * 36:
        pair.call("POST", "/allocations", {consumer: claim(1)}, 27)
        pair.call("GET", f"/allocations/{consumer}")
    pair.call("PUT", f"{AT}/aggregates", [OTHER, OTHER.upper(), OTHER.replace("-", "")], 18)
    for aggregate in OTHER, OTHER.upper():
        pair.call("GET", f"/resource_providers?member_of={aggregate}")
    _look(pair)


def repeated_names_and_uuids(pair):
    """By these texts Nova tells a lost race from another host that has its name."""
    host(pair)
    for name, uuid in ("host", OTHER), ("other", HOST), ("host", HOST), ("", OTHER):
        pair.call("POST", "/resource_providers", {"name": name, "uuid": uuid})
    pair.call("POST", "/resource_providers", {"name": "child", "uuid": CHILD})
    for name in "host", "":
        pair.call("PUT", f"/resource_providers/{CHILD}", {"name": name})
    for name in "", "HOST", "host%20":
        pair.call("GET", f"/resource_providers?name={name}")


def empty_and_odd_filters(pair):
    host(pair)
    pair.call("PUT", f"/allocations/{SERVER}", claim(1), 27)
    for name in (
        "",
        ":",
        "in:",
        "startswith:",
        "startswith:HW_NUMA_",
        "in:HW_NUMA_ROOT,HW_NUMA_ROOT",
    ):
        pair.call("GET", f"/traits?name={name}")
    for kind in "", "all", "allx", "unknown", "UNKNOWN", "xunknown":
        pair.call("GET", f"/usages?project_id=p&consumer_type={kind}")
    for key, value in itertools.product(["required", "member_of", "in_tree"], ["", "!", "%20"]):
        pair.call("GET", f"/resource_providers?{key}={value}")
        pair.call("GET", f"/allocation_candidates?resources=VCPU:1&{key}={value}")
    for resources in "VCPU:1,VCPU:9", "VCPU:%201", "%20VCPU:1", "VCPU:%2B1", "VCPU:1,", "VCPU:1_0":
        pair.call("GET", f"/allocation_candidates?resources={resources}")


def microversion_headers(pair):
    for value in (
        *("placement latest", "placement 1.40", "placement 2.0", "placement 1", "placement 1.05"),
        *("placement", "", "compute 2.1", "compute 2.1, placement 1.20", "PLACEMENT 1.20"),
    ):
        for path in "/", "/resource_classes/VCPU":
            pair.call("GET", path, None, 39, (("OpenStack-API-Version", value),))


def provider_filters_that_only_look_wrong_or_right(pair):
    host(pair)
    bare = HOST.replace("-", "")
    for query in (
        "resources=,&resources=VCPU:1",
        f"resources=VCPU:1&in_tree=,&in_tree={HOST}",
        f"uuid={bare}",
        f"in_tree={bare}",
    ):
        pair.call("GET", f"/resource_providers?{query}")


ALL = (
    provider_filters_that_only_look_wrong_or_right,
    extreme_inventories,
    a_reshape_that_reserves_more_than_there_is,
    extreme_numbers,
    odd_uuids,
    repeated_names_and_uuids,
    empty_and_odd_filters,
    microversion_headers,
)
