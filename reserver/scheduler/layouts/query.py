"""What a caller of Placement's API asks for."""

import msgspec

from reserver.model.specs.request import Resources

UNSUFFIXED = ""  # the request group whose classes may each come from another provider


class Condition(msgspec.Struct, frozen=True):
    """On traits or aggregates: one name of each required set, and none of the forbidden."""

    required: tuple[frozenset[str], ...] = ()
    forbidden: frozenset[str] = frozenset()

    @property
    def names(self) -> frozenset[str]:
        return self.forbidden.union(*self.required)

    def has_required(self, names: frozenset[str]) -> bool:
        return not any(map(names.isdisjoint, self.required))

    def has_forbidden(self, names: frozenset[str]) -> bool:
        return not self.forbidden.isdisjoint(names)

    def holds(self, names: frozenset[str]) -> bool:
        return self.has_required(names) and not self.has_forbidden(names)


class RequestGroup(msgspec.Struct, frozen=True):
    resources: Resources = {}
    traits: Condition = Condition()
    aggregates: Condition = Condition()
    in_tree: str | None = None  # the UUID of any provider of the tree that must serve it


class CandidateQuery(msgspec.Struct, frozen=True):
    groups: dict[str, RequestGroup]  # by suffix
    isolate: bool = False  # no two suffixed groups have the same provider
    same_subtree: tuple[frozenset[str], ...] = ()
    root_traits: Condition = Condition()
    nested: bool = True  # several providers of one tree may give resources
    limit: int | None = None
