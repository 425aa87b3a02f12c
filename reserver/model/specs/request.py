"""What a caller asks for, and how it is read."""

import functools
from collections.abc import Container
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from reserver.errors import BadInput
from reserver.model import limits, validation
from reserver.model.specs.seed import Seed, check_ssh_key, check_user_data

Resources = dict[str, int]
Policy = Literal["affinity", "anti-affinity", "soft-affinity", "soft-anti-affinity"]
Domain = Literal["host", "rack", "zone", "cell"]

DEFAULT_PROJECT = "default"
FOREIGN_PROJECT = "(foreign)"  # of the guests that agents find, until they are adopted
# The fields of a request that say where its instances may be, for as long as they live.
PLACES = ("cell", "zone", "aggregate")


class Value(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A frozen value that is stored and sent without its defaults."""


class Part(Value, frozen=True):
    """Resources and traits that one provider serves whole, wanted of `count` providers."""

    resources: Resources = {}
    traits: tuple[str, ...] = ()
    count: int = 1


class Group(Value, frozen=True):
    name: str
    policy: Policy
    domain: Domain = "host"
    max_per_domain: int | None = None

    @property
    def ceiling(self) -> int | None:
        """The most members that one domain may hold."""
        return (self.max_per_domain or 1) if self.policy == "anti-affinity" else None

    @property
    def spreads_by_host_too(self) -> bool:
        """Whether members may share a larger domain, and should then be on different hosts."""
        may_share = self.policy == "soft-anti-affinity" or (self.ceiling or 0) > 1
        return may_share and self.domain != "host"


class Request(Value, frozen=True):
    key: str | None = None
    name: str | None = None
    project: str = DEFAULT_PROJECT
    count: int = 1
    min_count: int | None = None
    ttl: float | None = None
    queue_for: float | None = None
    image: str | None = None
    flavor: str | None = None
    resources: Resources = {}
    traits: tuple[str, ...] = ()
    parts: dict[str, Part] = {}
    same_subtree: tuple[tuple[str, ...], ...] = ()
    isolate: bool = False
    group: Group | None = None
    host: str | None = None
    cell: str | None = None
    zone: str | None = None
    aggregate: str | None = None
    allow_flat: bool = False
    ssh_keys: tuple[str, ...] = ()
    user_data: str | None = None
    tags: dict[str, str] = {}
    lifetime: float | None = None
    at_end: Literal["keep", "release"] | None = None  # None is `keep`, or else its booking's
    priority: int = 0
    preemptible: bool = False
    booking: str | None = None

    @property
    def keeps_disk(self) -> bool:
        return self.at_end != "release"

    @property
    def seed(self) -> Seed | None:
        return Seed(self.ssh_keys, self.user_data) if self.ssh_keys or self.user_data else None

    def without_seed(self) -> "Request":
        return replace(self, ssh_keys=(), user_data=None) if self.seed else self

    @property
    def least(self) -> int:
        return self.min_count or self.count

    def size(self) -> Resources:
        """What one instance takes of each class, parts included."""
        total = dict(self.resources)
        for part in self.parts.values():
            for resource, amount in part.resources.items():
                total[resource] = total.get(resource, 0) + amount * part.count
        return total

    def names(self) -> set[str]:
        """Every resource class and trait that it mentions."""
        traits = [*self.traits, *(each for part in self.parts.values() for each in part.traits)]
        return {*self.size(), *trait_rule(tuple(traits)).names()}


class TraitRule(NamedTuple):
    required: frozenset[str]
    forbidden: frozenset[str]
    any_of: tuple[frozenset[str], ...]

    def names(self) -> list[str]:
        return sorted(self.required.union(self.forbidden, *self.any_of))


@functools.lru_cache(maxsize=1024)
def trait_rule(traits: tuple[str, ...]) -> TraitRule:
    """Sort `X`, `!X` and `in:X,Y` by what they mean."""
    return TraitRule(
        frozenset(each for each in traits if not each.startswith(("!", "in:"))),
        frozenset(each[1:] for each in traits if each.startswith("!")),
        tuple(frozenset(each[3:].split(",")) for each in traits if each.startswith("in:")),
    )


def parse_resources(raw: object, where: str) -> Resources:
    possible = validation.POSSIBLE_NAMES
    return {
        validation.resource_class(name, where, possible): validation.whole(n, f"{where}.{name}")
        for name, n in validation.mapping(raw, where, limits.CLASSES).items()
    }


def check_names(request: Request, where: str, newer: Container[str]) -> None:
    """Catch a mistyped class or trait, given the newer names that imports have brought."""
    parts = {f"{where}.parts[{name!r}]": part for name, part in request.parts.items()}
    for at, each in ({where: Part(request.resources, request.traits)} | parts).items():
        for resource in each.resources:
            validation.resource_class(resource, f"{at}.resources", newer)
        for trait in trait_rule(each.traits).names():
            validation.trait(trait, f"{at}.traits", newer)


def parse_request(raw: object, where: str = "request") -> Request:
    """Check a request from outside. A field that is null counts as not given.

    Only the ledger knows every class and trait, so the worker goes on to `check_names`.
    """
    fields = _fields(raw, where, Request)
    if "parts" in fields:
        parts = validation.mapping(fields["parts"], f"{where}.parts", limits.PARTS)
        fields["parts"] = {
            validation.name(name, f"{where}.parts"): _part(part, f"{where}.parts[{name!r}]")
            for name, part in parts.items()
        }
    request = validation.convert(fields, Request, where)
    for field in ("key", "name", "project", "flavor", "host", "booking", *PLACES):
        if field in fields:
            validation.name(fields[field], f"{where}.{field}")
    if request.image is not None:
        validation.name(request.image, f"{where}.image", limits.IMAGE_LENGTH)
    validation.whole(request.count, f"{where}.count", most=limits.COUNT)
    if request.min_count is not None:
        validation.whole(request.min_count, f"{where}.min_count", most=request.count)
    if request.ttl is not None:
        validation.seconds(request.ttl, f"{where}.ttl")
    if request.queue_for is not None:
        validation.seconds(request.queue_for, f"{where}.queue_for", zero=True)
    _check_traits(request.traits, f"{where}.traits")
    _check_subtrees(request, where)
    _check_guest(request, where)
    _check_term(request, where)
    if request.flavor is None and request.booking is None and not request.size():
        raise BadInput(f"{where}.resources: ask for some resource, such as VCPU=1")
    if request.group is not None:
        request = replace(request, group=_group(request.group, f"{where}.group"))
    return request


def _fields(raw: object, where: str, kind: type[Value]) -> dict[str, Any]:
    given = validation.mapping(raw, where, 100).items()
    fields = {k: v for k, v in given if v is not None or k not in kind.__struct_fields__}
    if "resources" in fields:
        fields["resources"] = parse_resources(fields["resources"], f"{where}.resources")
    return fields


def _part(raw: object, where: str) -> Part:
    part = validation.convert(_fields(raw, where, Part), Part, where)
    validation.whole(part.count, f"{where}.count", most=limits.PARTS)
    _check_traits(part.traits, f"{where}.traits")
    if not part.resources and not part.traits:
        raise BadInput(f"{where}: needs resources or traits")
    return part


def _check_traits(traits: tuple[str, ...], where: str) -> None:
    if not traits:
        return
    validation.at_most(sum(each.count(",") + 1 for each in traits), where, limits.TRAITS)
    rule = trait_rule(traits)
    for each in rule.names():
        validation.trait(each, where, validation.POSSIBLE_NAMES)
    if both := rule.required & rule.forbidden:
        raise BadInput(f"{where}: {min(both)} is both required and forbidden")


def _check_subtrees(request: Request, where: str) -> None:
    validation.at_most(len(request.same_subtree), f"{where}.same_subtree", limits.PARTS)
    for names in request.same_subtree:
        validation.at_most(len(names), f"{where}.same_subtree", limits.PARTS)
        if not names:
            raise BadInput(f"{where}.same_subtree: an entry names no part")
        for name in names:
            if name not in request.parts:
                raise BadInput(f"{where}.same_subtree: no part is named {validation.quoted(name)}")


def _check_guest(request: Request, where: str) -> None:
    validation.at_most(len(request.ssh_keys), f"{where}.ssh_keys", limits.SSH_KEYS)
    for index, key in enumerate(request.ssh_keys):
        check_ssh_key(key, f"{where}.ssh_keys[{index}]")
    if request.user_data:
        check_user_data(request.user_data, f"{where}.user_data")
    check_tags(request.tags, f"{where}.tags")


def _check_term(request: Request, where: str) -> None:
    if request.lifetime is not None:
        validation.seconds(request.lifetime, f"{where}.lifetime", most=limits.HORIZON)
    if request.priority:
        validation.whole(request.priority, f"{where}.priority", -limits.PRIORITY, limits.PRIORITY)
    if request.preemptible and request.booking:
        raise BadInput(f"{where}.preemptible: an instance in a booking's slot cannot be")


def check_tags(tags: dict[str, str], where: str) -> None:
    validation.at_most(len(tags), where, limits.TAGS)
    for key, value in tags.items():
        if "=" in validation.name(key, f"{where}: a key"):
            raise BadInput(f"{where}: the key {validation.quoted(key)} must not hold '='")
        if value:
            validation.name(value, f"{where}[{validation.quoted(key)}]")


def _group(group: Group, where: str) -> Group:
    validation.name(group.name, f"{where}.name")
    if group.max_per_domain is None:
        return group
    validation.whole(group.max_per_domain, f"{where}.max_per_domain")
    if group.policy != "anti-affinity":
        raise BadInput(f"{where}.max_per_domain: goes only with the policy anti-affinity")
    # One spelling of the default, so that two requests for the same group compare equal.
    return replace(group, max_per_domain=None) if group.max_per_domain == 1 else group
