"""Says what an import removes from hosts or flavors, in a few lines however many there are."""

import collections
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from reserver.model.specs.host import Host, Inventory
from reserver.model.specs.request import Part, Request
from reserver.model.text import list_names

_CLASS, _SETTING = "resource class", "setting"
# In the order of the report.
_KINDS = ("cell", "zone", "rack", "aggregate", "provider", "part", _CLASS, "trait", _SETTING)
_SETTINGS = ("reserved", "allocation_ratio", "min_unit", "max_unit", "step_size")
_DEFAULTS = Inventory(0)
_LINES_OF_A_KIND, _NAMES_IN_A_LINE = 5, 50


class _Item(NamedTuple):
    """One thing that a host or a flavor has."""

    kind: str
    name: str
    place: str = ""  # the provider or part that has it, unless that is the top level


# Each item with its value, if it has one that is worth showing.
_Items = dict[_Item, str]


def of_hosts(changes: Iterable[tuple[Host, Host]]) -> list[str]:
    """Each change is a host as it was and as it will be."""
    return _report({old.name: _lost(_host_items(old), _host_items(new)) for old, new in changes})


def of_flavors(changes: Mapping[str, tuple[Request, Request]]) -> list[str]:
    return _report({name: _lost(*map(_flavor_items, pair)) for name, pair in changes.items()})


def _host_items(host: Host) -> _Items:
    # These are values with no name, so that to get another zone is not to lose one.
    items = {_Item(k, ""): name for k in ("cell", "zone", "rack") if (name := getattr(host, k))}
    items |= {_Item("aggregate", each): "" for each in host.aggregates}
    for path, provider in host.tree.walk(""):
        if place := path[1:]:
            items[_Item("provider", place)] = ""
        items |= {_Item("trait", each, place): "" for each in provider.traits}
        for resource, inventory in provider.inventory.items():
            items[_Item(_CLASS, resource, place)] = ""
            for field in _SETTINGS:
                if (value := getattr(inventory, field)) != getattr(_DEFAULTS, field):
                    items[_Item(_SETTING, f"{resource} {field}", place)] = f"={value}"
    return items


def _flavor_items(flavor: Request) -> _Items:
    items = [_Item("part", name) for name in flavor.parts]
    items += [_Item(_SETTING, f"same_subtree {'+'.join(each)}") for each in flavor.same_subtree]
    items += [_Item(_SETTING, "isolate")] * flavor.isolate
    for place, part in {"": Part(flavor.resources, flavor.traits), **flavor.parts}.items():
        items += [_Item(_CLASS, each, place) for each in part.resources]
        items += [_Item("trait", each, place) for each in part.traits]
    return dict.fromkeys(items, "")


def _lost(old: _Items, new: _Items) -> Iterator[tuple[str, str]]:
    """Yield the kind and the description of each loss."""
    moved = {each[:2] for each in new.keys() - old.keys()}  # to another provider or part
    gone = {each for each in old.keys() - new.keys() if each[:2] not in moved}
    remaining = {each[:2] for each in new}
    places = {"", *(each.name for each in new if each.kind in ("provider", "part"))}
    for item in gone:
        kind, name, place = item
        if kind == _SETTING and _Item(_CLASS, name.partition(" ")[0], place) in gone:
            continue  # it goes with its class
        if (kind, name) not in remaining:
            yield kind, name + old[item]
        elif place in places:
            yield kind, name + old[item] + (f" of {place}" if place else " at the top level")


def _report(losses: Mapping[str, Iterable[tuple[str, str]]]) -> list[str]:
    owners: dict[str, dict[str, list[str]]] = {k: collections.defaultdict(list) for k in _KINDS}
    for owner in sorted(losses):
        for kind, what in set(losses[owner]):
            owners[kind][what].append(owner)
    return [line for kind in _KINDS for line in _lines(kind, owners[kind])]


def _lines(kind: str, owners: Mapping[str, list[str]]) -> Iterator[str]:
    """What the same hosts lose shares a line, and the losses of the most hosts come first."""
    together = collections.defaultdict(list)
    for what in sorted(owners):
        together[tuple(owners[what])].append(what)
    groups = sorted(together.items(), key=lambda group: -len(group[0]))
    plural = f"{kind}es" if kind == _CLASS else f"{kind}s"
    for names, lost in groups[:_LINES_OF_A_KIND]:
        verb, noun = "lose" if names[1:] else "loses", plural if lost[1:] else kind
        yield f"{list_names(names)} {verb} the {noun} {list_names(lost, _NAMES_IN_A_LINE)}"
    if rest := groups[_LINES_OF_A_KIND:]:
        who = list_names(sorted({name for names, _ in rest for name in names}))
        what = list_names([each for _, lost in rest for each in lost], _NAMES_IN_A_LINE)
        yield f"{who} each lose one or more of the {plural} {what}"
