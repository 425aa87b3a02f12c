"""Writes allocation candidates as JSON, without building an object for each of them."""

import itertools
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from msgspec import Struct
from msgspec.json import encode

from reserver.scheduler.layouts.listing import Candidate, Layout
from reserver.scheduler.layouts.problem import Member
from reserver.scheduler.layouts.query import CandidateQuery
from reserver.scheduler.layouts.trees import Tree

_CHUNK = 1000  # candidates, or trees
_WHOLE_TREES = 29  # from this microversion, a tree's summaries are the same for every query
_PLACE = re.compile(rb"%([0-9]+)%")


class _Template(Struct):
    """A layout's JSON, with places for UUIDs of its anchor."""

    text: bytes
    uuids: Callable[[tuple[bytes, ...]], object]  # takes them from the anchor's `written`
    givers: list[Member]  # the providers that give resources
    anchor_gives: bool


def answer(candidates: list[Candidate], query: CandidateQuery, version: int) -> Iterator[bytes]:
    """The JSON in chunks, each made when it is sent, so that no call holds all of it."""
    anchors, layouts = [each[0] for each in candidates], [each[1] for each in candidates]
    known = {each: _template(each, version) for each in set(layouts)}
    templates = [known[each] for each in layouts]
    pairs = zip(templates, _written(anchors), strict=True)
    requests = (template.text % template.uuids(written) for template, written in pairs)
    if version < _WHOLE_TREES:
        givers = zip(anchors, (each.givers for each in templates), strict=True)
        summaries = _older_summaries(givers, query, version)
    else:
        trees = dict.fromkeys(itertools.compress(anchors, [t.anchor_gives for t in templates]))
        trees |= {m.tree: None for each in known.values() for m in each.givers if m.tree}
        summaries = map(operator.itemgetter(-1), _written(trees))
    return itertools.chain(
        _joined(b'{"allocation_requests":[', requests),
        _joined(b'],"provider_summaries":{', summaries),
        [b"}}"],
    )


def _written(trees: Iterable[Tree]) -> list[tuple[bytes, ...]]:
    """For each tree, its providers' UUIDs and then its summaries."""
    return [each.written or _write(each) for each in trees]


def _write(tree: Tree) -> tuple[bytes, ...]:
    every = {uuid: _summary(tree, at, _WHOLE_TREES) for at, uuid in enumerate(tree.uuids)}
    tree.written = tuple([encode(each)[1:-1] for each in (*tree.uuids, every)])
    return tree.written


def _joined(opening: bytes, items: Iterator[bytes]) -> Iterator[bytes]:
    yield opening + b",".join(itertools.islice(items, _CHUNK))
    while more := b",".join(itertools.islice(items, _CHUNK)):
        yield b"," + more


def _template(layout: Layout, version: int) -> _Template:
    """No class, suffix or UUID has a percent sign: the API lets none in."""

    def uuid(member: Member) -> str:
        return member.tree.uuids[member.provider] if member.tree else f"%{member.provider}%"

    allocations = layout.allocations()
    by_uuid = {uuid(member): {"resources": each} for member, each in allocations.items()}
    request: dict[str, Any] = {"allocations": by_uuid}
    if version < 12:
        listed = [{"resource_provider": {"uuid": id}, **each} for id, each in by_uuid.items()]
        request["allocations"] = listed
    if version >= 34:
        request["mappings"] = {s: list(map(uuid, each)) for s, each in layout.mappings().items()}
    text = encode(request)
    providers = [int(each) for each in _PLACE.findall(text)]
    uuids = operator.itemgetter(*providers) if providers else lambda _: ()
    anchor_gives = not all(member.tree for member in allocations)
    return _Template(_PLACE.sub(b"%b", text), uuids, list(allocations), anchor_gives)


def _older_summaries(
    givers: Iterable[tuple[Tree, list[Member]]], query: CandidateQuery, version: int
) -> Iterator[bytes]:
    """These have only the providers that give resources, and before 1.27 only the asked classes."""
    asked = {resource for group in query.groups.values() for resource in group.resources}
    providers = ((m.tree or anchor, m.provider) for anchor, members in givers for m in members)
    for tree, provider in dict.fromkeys(providers):
        summary = _summary(tree, provider, version)
        if version < 27:
            summary["resources"] = {k: v for k, v in summary["resources"].items() if k in asked}
        yield encode({tree.uuids[provider]: summary})[1:-1]


def _summary(tree: Tree, provider: int, version: int) -> dict[str, Any]:
    structure, capacity = tree.form.structure, tree.capacity
    resources = {
        resource: {"capacity": capacity[slot], "used": capacity[slot] - tree.free[slot]}
        for resource, slot in structure.slots[provider].items()
    }
    summary: dict[str, Any] = {"resources": resources}
    if version >= 17:
        # Placement gives the standard ones first.
        traits = structure.traits[provider]
        summary["traits"] = sorted(traits, key=lambda each: (each.startswith("CUSTOM_"), each))
    if version >= 29:
        parent = tree.uuids[structure.parents[provider]] if provider else None
        summary |= {"parent_provider_uuid": parent, "root_provider_uuid": tree.uuids[0]}
    return summary
