"""Writes allocation candidates as JSON, without building an object for each of them."""

import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from msgspec.json import encode

from reserver.scheduler.layouts.listing import Candidate, Layout
from reserver.scheduler.layouts.problem import Member
from reserver.scheduler.layouts.query import CandidateQuery
from reserver.scheduler.layouts.trees import Tree

_CHUNK = 1000  # candidates, or trees
_WHOLE_TREES = 29  # from this microversion, a tree's summaries are the same for every query


class _Written(NamedTuple):
    tree: Tree
    uuids: dict[bytes, bytes]  # by the provider's number, as a template names it
    summaries: bytes


class _Template(NamedTuple):
    """A layout's JSON, with a place for each UUID of its anchor."""

    text: bytes
    givers: list[Member]  # the providers that give resources
    anchor_gives: bool


class CandidateWriter:
    """It keeps each tree's summaries until the tree changes. Not for use by several threads."""

    def __init__(self) -> None:
        self._written: dict[int, _Written] = {}  # by row

    def answer(
        self, candidates: list[Candidate], query: CandidateQuery, version: int
    ) -> Iterator[bytes]:
        """The JSON in chunks, which any thread may make later, so that no call holds all of it."""
        templates: dict[Layout, _Template] = {}
        texts, uuids, summaries = [], [], {}
        for tree, layout in candidates:
            if (template := templates.get(layout)) is None:
                template = templates[layout] = _template(layout, version)
                for other in filter(None, (member.tree for member in template.givers)):
                    summaries[other] = self._of(other).summaries
            written = self._of(tree)
            texts.append(template.text)
            uuids.append(written.uuids)
            if template.anchor_gives:
                summaries[tree] = written.summaries
        described: Iterable[bytes] = summaries.values()
        if version < _WHOLE_TREES:
            givers = ((tree, templates[layout].givers) for tree, layout in candidates)
            described = _older_summaries(givers, query, version)
        return itertools.chain(
            _joined(b'{"allocation_requests":[', map(operator.mod, texts, uuids)),
            _joined(b'],"provider_summaries":{', iter(described)),
            [b"}}"],
        )

    def _of(self, tree: Tree) -> _Written:
        written = self._written.get(tree.row)
        if written is None or written.tree is not tree:
            uuids = {b"%d" % at: encode(uuid)[1:-1] for at, uuid in enumerate(tree.uuids)}
            every = {uuid: _summary(tree, at, _WHOLE_TREES) for at, uuid in enumerate(tree.uuids)}
            written = self._written[tree.row] = _Written(tree, uuids, encode(every)[1:-1])
        return written


def _joined(opening: bytes, items: Iterator[bytes]) -> Iterator[bytes]:
    yield opening + b",".join(itertools.islice(items, _CHUNK))
    while more := b",".join(itertools.islice(items, _CHUNK)):
        yield b"," + more


def _template(layout: Layout, version: int) -> _Template:
    """No class, suffix or UUID has a percent sign: the API lets none in."""

    def uuid(member: Member) -> str:
        return member.tree.uuids[member.provider] if member.tree else f"%({member.provider})b"

    allocations = layout.allocations()
    by_uuid = {uuid(member): {"resources": each} for member, each in allocations.items()}
    request: dict[str, Any] = {"allocations": by_uuid}
    if version < 12:
        listed = [{"resource_provider": {"uuid": id}, **each} for id, each in by_uuid.items()]
        request["allocations"] = listed
    if version >= 34:
        request["mappings"] = {s: list(map(uuid, each)) for s, each in layout.mappings().items()}
    return _Template(encode(request), list(allocations), not all(m.tree for m in allocations))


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
