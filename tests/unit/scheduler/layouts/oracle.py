"""Random fleets and queries, and their candidates as found by trying every combination."""

import collections
import itertools

from reserver.model.specs.host import SHARES, Host, Inventory, Provider
from reserver.scheduler.layouts.query import CandidateQuery, Condition, RequestGroup

CLASSES, TRAITS, AGGREGATES = ("VCPU", "DISK_GB", "VGPU"), ("A", "B", "C"), ("x", "y", "z")
Node = collections.namedtuple("Node", "path root inventory traits aggregates used")


def host(name, tree, aggregates=()):
    """Each provider's UUID is its path."""
    children = tuple((path, name + path) for path, _ in tree.walk("") if path)
    return Host(name, tree, aggregates=tuple(aggregates), uuid=name, child_uuids=children)


def random_fleet(rng):
    """Pairs of a host and its use. Like hosts and like children are common."""
    trees, fleet = [_provider(rng, "", 0) for _ in range(rng.randint(1, 3))], []
    for number in range(rng.randint(2, 5)):
        each = host(f"h{number}", rng.choice(trees), _some(rng, AGGREGATES, 0.4))
        used = {
            path: {name: rng.choice([0, 0, 0, 1, 2, 5]) for name in provider.inventory}
            for path, provider in each.providers()
        }
        fleet.append((each, used))
    return fleet


def _some(rng, names, chance):
    return tuple(name for name in names if rng.random() < chance)


def _provider(rng, name, depth):
    inventory = {
        resource: Inventory(
            rng.randint(2, 6),
            reserved=rng.choice([0, 0, 0, 1]),
            allocation_ratio=rng.choice([1.0, 1.0, 1.5]),
            min_unit=rng.choice([1] * 9 + [2]),
            max_unit=rng.choice([100, 100, 2, 3]),
            step_size=rng.choice([1] * 9 + [2]),
        )
        for resource in _some(rng, CLASSES, 0.6)
    }
    children = []
    for number in range(rng.choice([[0, 0, 1, 2, 3], [0, 0, 0, 1, 2], [0]][depth])):
        like = children[-1] if children and rng.random() < 0.6 else _provider(rng, "", depth + 1)
        parts = like.inventory, like.traits, like.children, like.aggregates
        children.append(Provider(f"c{number}", *parts))
    traits = _some(rng, TRAITS, 0.5) + _some(rng, [SHARES], 0.15 if depth else 0.3)
    aggregates = _some(rng, AGGREGATES, 0.25 if depth else 0)
    return Provider(name, inventory, traits, tuple(children), aggregates)


def _condition(rng, names):
    required = (frozenset(rng.sample(names, rng.randint(1, 2))) for _ in _some(rng, "12", 0.12))
    return Condition(tuple(required), frozenset(_some(rng, names, 0.04)))


def random_group(rng, fleet, least=1):
    resources = {name: rng.randint(1, 2) for name in rng.sample(CLASSES, rng.randint(least, 2))}
    in_tree = rng.choice(nodes(fleet)).path if rng.random() < 0.07 else None
    return RequestGroup(resources, _condition(rng, TRAITS), _condition(rng, AGGREGATES), in_tree)


def random_query(rng, fleet):
    nested, suffixes = rng.random() < 0.8, list("123"[: rng.randint(0, 3)])
    groups = {"": random_group(rng, fleet)} if not suffixes or rng.random() < 0.5 else {}
    for suffix in suffixes:
        groups[suffix] = random_group(rng, fleet, least=0 if groups and nested else 1)
    subtrees = [
        frozenset(rng.sample(suffixes, rng.randint(2, len(suffixes))))
        for _ in _some(rng, "12", 0.3 if nested and len(suffixes) > 1 else 0)
    ]
    root = _condition(rng, TRAITS)
    return CandidateQuery(groups, rng.random() < 0.4, tuple(subtrees), root, nested)


def nodes(fleet):
    return [
        Node(
            path,
            each.name,
            provider.inventory,
            set(provider.traits),
            set(each.aggregates if path == each.name else provider.aggregates),
            used.get(path, {}),
        )
        for each, used in fleet
        for path, provider in each.providers()
    ]


def _has(condition, names):
    return all(each & names for each in condition.required)


def _meets(condition, names):
    return _has(condition, names) and not condition.forbidden & names


def _fits(node, resource, amount):
    inventory = node.inventory.get(resource)
    return (
        inventory
        and inventory.allows(amount)
        and node.used.get(resource, 0) + amount <= inventory.capacity
    )


def serves(node, group):
    return (
        all(_fits(node, *each) for each in group.resources.items())
        and _meets(group.traits, node.traits)
        and _meets(group.aggregates, node.aggregates)
        and (not group.in_tree or group.in_tree.split("/")[0] == node.root)
    )


def _unsuffixed(group, anchor, near):
    def may(node):
        own = node.root == anchor.root
        return (
            (not group.in_tree or (own and group.in_tree.split("/")[0] == node.root))
            and not group.aggregates.forbidden & (node.aggregates | anchor.aggregates)
            and (
                _has(group.aggregates, node.aggregates)
                or (own and _has(group.aggregates, anchor.aggregates))
            )
        )

    by_class = [
        [(node, {name: amount}) for node in near if may(node) and _fits(node, name, amount)]
        for name, amount in group.resources.items()
    ]
    for way in itertools.product(*by_class):
        if _meets(group.traits, set().union(*(node.traits for node, _ in way))):
            yield way


def _is_valid(query, chosen, taken, by_path):
    paths = {suffix: way[0][0].path for suffix, way in chosen.items() if suffix}
    givers = {path for path, _ in taken}
    return (
        all(_fits(by_path[path], name, amount) for (path, name), amount in taken.items())
        and (not query.isolate or len(set(paths.values())) == len(paths))
        and (query.nested or len({by_path[path].root for path in givers}) == len(givers))
        and all(
            any(all(f"{paths[b]}/".startswith(f"{paths[a]}/") for b in each) for a in each)
            for each in query.same_subtree
        )
    )


def candidates(fleet, query):
    """A set of pairs: the amounts by path and class, and the pairs of a suffix and a path."""
    by_path, found = {node.path: node for node in nodes(fleet)}, set()
    for anchor in (by_path[each.name] for each, _ in fleet):
        own = [node for node in by_path.values() if node.root == anchor.root]
        joined = set().union(*(node.aggregates for node in own))
        near = [
            node
            for node in by_path.values()
            if node in own or (SHARES in node.traits and node.aggregates & joined)
        ]
        ways = [
            [[(node, group.resources)] for node in near if serves(node, group)]
            if suffix
            else _unsuffixed(group, anchor, near)
            for suffix, group in query.groups.items()
        ]
        for combination in itertools.product(*ways):
            chosen, taken = dict(zip(query.groups, combination, strict=True)), collections.Counter()
            for node, resources in itertools.chain(*combination):
                taken.update({(node.path, name): amount for name, amount in resources.items()})
            if _meets(query.root_traits, anchor.traits) and _is_valid(
                query, chosen, taken, by_path
            ):
                mapped = ((suffix, node.path) for suffix, way in chosen.items() for node, _ in way)
                found.add((frozenset(taken.items()), frozenset(mapped)))
    return found
