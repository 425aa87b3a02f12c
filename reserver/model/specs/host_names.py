"""Host names that may mean one machine, because they differ only in case or in their domain."""

import collections
import re
from collections.abc import Collection, Iterable

from reserver.errors import Refused
from reserver.model.text import host_command, list_names

_ADDRESS = re.compile(r"[0-9.]+")


class SimilarNames:
    def __init__(self, known: Iterable[str]) -> None:
        self._by_short_name = collections.defaultdict(list)
        for name in known:
            self._by_short_name[_labels(name)[0]].append(name)

    def in_any_domain(self, name: str) -> list[str]:
        """The known names that are the same as this one up to the first dot."""
        return self._by_short_name.get(_labels(name)[0], [])

    def find(self, name: str) -> list[str]:
        """The name if it is known, or else those in another case or with more or less domain.

        n1.east and n1.west have different domains, and so are different hosts.
        """
        if name in (similar := self.in_any_domain(name)):
            return [name]
        own, labels = _labels(name), {each: _labels(each) for each in similar}
        return [each for each in similar if labels[each] == own] or [
            each for each in similar if labels[each][: len(own)] == own[: len(labels[each])]
        ]


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """The end of a message about a host that was not found. It is empty if none is similar."""
    names = SimilarNames(known)
    similar = sorted(names.find(name) or names.in_any_domain(name))
    return f"; did you mean {' or '.join(map(repr, similar[:3]))}?" if similar else ""


def check_new(names: Collection[str], known: Iterable[str]) -> list[str]:
    """Refuse to add a second name for a machine. Return warnings about names that may be one.

    `names` are all the hosts of one import or registration, new or not. Those that are `known`
    always pass. To list both n1 and n1.east is to say that they are two machines.
    """
    known, listed = set(known), set(names)
    new = [name for name in names if name not in known]
    spellings = {_labels(name): name for name in sorted(known)} if new else {}
    unlisted, similar = SimilarNames(known - listed), SimilarNames(known)
    clashes, doubts = [], []
    for name in new:
        if (other := spellings.setdefault(_labels(name), name)) != name and other not in known:
            raise Refused(
                f"the hosts {other!r} and {name!r} would count one machine twice: leave one out, "
                "and use `reserver host rename` if you want to change its name later"
            )
        if same := [other] if other != name else unlisted.find(name):
            clashes.append((min(same), name))
        elif alike := similar.in_any_domain(name):
            doubts.append(f"{name} (like {min(alike)})")
    if clashes:
        raise Refused(_clash(*clashes[0], more=len(clashes) - 1))
    if not doubts:
        return []
    advice = "if one is the same machine, delete it again and use `reserver host rename`"
    return [f"new hosts are named like known ones: {list_names(doubts)}; {advice}"]


def _clash(old: str, new: str, more: int) -> str:
    message = (
        f"{new!r} looks like another name for the host {old!r}, which would then be counted twice: "
        f"call it {old!r}, or first run `{host_command('rename', old, new)}`"
    )
    if _labels(old) != _labels(new):
        message += "; if they are two machines, import one file that lists both"
    return message + (f" ({more:,} more of the names have the same problem)" if more else "")


def without_ancestor(name: str, ancestors: list[str]) -> str:
    """Placement's names are unique in the whole cloud, so a child's often repeats its parent's."""
    for ancestor in reversed(ancestors):
        rest = name[len(ancestor) :]
        if name.startswith(ancestor) and rest[1:].strip() and rest[0] in "_:/-":
            return rest[1:]
    return name


def _labels(name: str) -> tuple[str, ...]:
    name = name.strip().casefold().removesuffix(".")
    return (name,) if _ADDRESS.fullmatch(name) else tuple(name.split("."))
