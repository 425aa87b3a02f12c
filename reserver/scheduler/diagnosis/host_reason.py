"""Says, in an operator's words, why a request does not fit on one host."""

from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from reserver.model.specs.request import Request, trait_rule
from reserver.scheduler.search.spanning import Offer, could_split
from reserver.scheduler.state.flat_hosts import counted_as
from reserver.scheduler.state.request_shape import Need, RequestShape
from reserver.scheduler.state.topology import Topology, Units

# Solves a request on the host in question. Once its work limit is reached, it always says no.
Fits = Callable[[Request], bool]


def host_reason(shape: RequestShape, topology: Topology, free: list[int], fits: Fits) -> str:
    """Return a clause such as "no NUMA node has 16 VCPU free", in which "it" means the host."""
    reasons = list(_host_traits(shape, topology))
    for need in [*shape.sized, *(each for each in shape.needs if not each.resources)]:
        if found := _missing(need, shape, topology) or _short(need, shape, topology, free):
            reasons.append(found)
    return " and ".join(reasons[:3]) or _together(shape, topology, free, fits)


def unknown_names(request: Request, topologies: list[Topology]) -> str | None:
    """The classes and traits that the request needs and no host has at all."""
    classes = {units.resource for topology in topologies for units in topology.units}
    traits = {trait for topology in topologies for node in topology.nodes for trait in node.traits}
    for topology in topologies if request.allow_flat else ():
        if topology.is_flat:
            classes |= {c for c in request.size() if counted_as(c, topology)[0] in classes}
    missing = [f"any {each}" for each in request.size() if each not in classes]
    for wanted in (request.traits, *(part.traits for part in request.parts.values())):
        rule = trait_rule(wanted)
        choices = [*({each} for each in sorted(rule.required)), *rule.any_of]
        missing += [_trait(choice) for choice in choices if traits.isdisjoint(choice)]
    return " or ".join(list(dict.fromkeys(missing))[:3]) or None


def _noun(topology: Topology, providers: Iterable[int], need: Need) -> str:
    """What an operator calls these providers."""
    nouns = set()
    for provider in providers:
        classes = {units.resource for units in topology.nodes[provider].units}
        if not provider:
            nouns.add("host")
        elif topology.nodes[provider].is_pool:
            nouns.add("pool")
        elif classes & {"VCPU", "PCPU", "MEMORY_MB"}:
            nouns.add("NUMA node")
        else:
            nouns.add("GPU" if any("GPU" in each for each in classes) else "device")
    if not nouns and any("GPU" in resource for resource, _ in need.resources):
        return "GPU"
    return nouns.pop() if len(nouns) == 1 else "provider"


def _trait(choice: Iterable[str]) -> str:
    return f"the trait {' or '.join(sorted(choice))}"


def _host_traits(shape: RequestShape, topology: Topology) -> Iterator[str]:
    if forbidden := trait_rule(shape.traits).forbidden & topology.nodes[0].traits:
        yield f"it has the forbidden trait {min(forbidden)}"
    top = [p for need in shape.needs if need.part is None for p in shape.options(need, topology)]
    serving = {trait for provider in top for trait in topology.nodes[provider].traits}
    for choice in shape.non_root_traits(topology):
        if choice & serving:
            continue
        if any(choice & node.traits for node in topology.nodes):
            yield f"{_trait(choice)} is only on a provider that serves none of `resources`"
        else:
            yield f"it lacks {_trait(choice)}"


def _missing(need: Need, shape: RequestShape, topology: Topology) -> str | None:
    """Why too few providers could serve the need, even on an empty host."""
    options = shape.options(need, topology)
    if len(options) >= need.providers:
        return None
    classes = " and ".join(dict(need.resources))
    holders = [
        provider
        for provider, node in enumerate(topology.nodes)
        if all((node.path, resource) in topology.slots for resource, _ in need.resources)
    ]
    if not holders:
        return f"no one provider has {classes}" if need.resources[1:] else f"it has no {classes}"
    noun = _noun(topology, holders, need).replace("host", "provider") if classes else "provider"
    traits = need.traits if need.part else [each for each in shape.traits if each[0] == "!"]
    wanted = classes if len(holders) == len(options) else f"the traits {' '.join(traits)}"
    if len(holders) > len(options) and len(traits) == 1 and traits[0].isidentifier():
        wanted = _trait(traits)
    return _too_few(len(options), need.providers, noun, wanted)


def _short(need: Need, shape: RequestShape, topology: Topology, free: list[int]) -> str | None:
    """Why too few providers can serve the need now: a unit rule, or what is free."""
    options = shape.options(need, topology)
    if shape.divides(need, topology):
        return _short_in_all(need, [slot for ((slot, _),) in options.values()], topology, free)
    slots = list(options.values())
    roomy = [each for each in slots if all(free[slot] >= amount for slot, amount in each)]
    allowed = [each for each in slots if all(topology.units[s].allows(n) for s, n in each)]
    able = sum(each in allowed for each in roomy)
    if able >= need.providers:
        return None
    noun = _noun(topology, options, need)
    if len(allowed) < need.providers or len(roomy) >= need.providers:
        return next(
            _broken_rule(topology.units[slot], amount, noun)
            for each in roomy + slots
            for slot, amount in each
            if not topology.units[slot].allows(amount)
        )
    # Name only the classes that are short, unless they are short only in combination.
    scarce = [
        each
        for at, each in enumerate(need.resources)
        if all(free[takes[at][0]] < takes[at][1] for takes in slots)
    ]
    wanted = " and ".join(f"{amount} {resource}" for resource, amount in scarce or need.resources)
    if noun in ("host", "pool"):
        path = topology.nodes[min(options)].path
        left = " and ".join(f"{max(free[topology.slots[path, r]], 0)} {r}" for r, _ in scarce)
        who = f"its pool {path!r}" if path else "it"
        return f"{who} has {left} free, not {' and '.join(str(n) for _, n in scarce)}"
    if need.traits:
        wanted = f"the traits {' '.join(need.traits)} and {wanted}"
    return _too_few(len(roomy), need.providers, noun, f"{wanted} free")


def _short_in_all(need: Need, slots: list[int], topology: Topology, free: list[int]) -> str | None:
    """Why these slots together cannot serve a need that they may share."""
    ((resource, amount),) = need.resources
    if (left := sum(max(free[slot], 0) for slot in slots)) < amount:
        return f"its NUMA nodes have {left} {resource} free in all, not {amount}"
    offers = [Offer(topology.units[s], topology.units[s].largest(free[s])) for s in slots]
    if could_split(amount, offers):
        return None
    rules = "min_unit, max_unit and step_size"
    return f"its NUMA nodes cannot give {amount} {resource} in shares that keep to their {rules}"


def _too_few(found: int, needed: int, noun: str, what: str) -> str:
    if not found:
        return f"no {noun} has {what}"
    return f"only {found} {noun}{' has' if found == 1 else 's have'} {what}, not {needed}"


def _broken_rule(units: Units, amount: int, noun: str) -> str:
    lead = {"host": "it gives", "pool": "its pool gives"}.get(noun, f"a {noun} gives")
    if amount > units.max_unit:
        return f"{lead} one instance at most {units.max_unit} {units.resource} (max_unit)"
    if amount < units.min_unit:
        return f"{lead} no less than {units.min_unit} {units.resource} (min_unit)"
    return f"{lead} {units.resource} only in steps of {units.step_size} (step_size)"


def _together(shape: RequestShape, topology: Topology, free: list[int], fits: Fits) -> str:
    """Each need could be met alone, so find the rule that keeps them from all being met."""
    request = shape.request
    if request.isolate and fits(replace(request, isolate=False)):
        return "too few providers have room to give each part its own (isolate)"
    if request.same_subtree and fits(replace(request, same_subtree=(), isolate=False)):
        rules = request.same_subtree
        names = next((x for x in rules[:8] if not fits(replace(request, same_subtree=(x,)))), None)
        if names is None:
            return "its parts fit only if they are not kept together (same_subtree)"
        needs = [need for need in shape.needs if need.part in names]
        nouns = {_noun(topology, shape.options(need, topology), need) for need in needs}
        where = "NUMA node" if "NUMA node" in nouns else "subtree"
        listed = " and ".join(map(repr, names)) if len(names) < 5 else f"{len(names)} parts"
        return f"no {where} has room for {listed} together (same_subtree)"
    if request.traits and fits(replace(request, traits=())):
        return f"the providers with the traits {' '.join(request.traits)} have no room"
    for resource, amount in request.size().items():
        slots = [slot for (_, each), slot in topology.slots.items() if each == resource]
        if (left := sum(max(free[slot], 0) for slot in slots)) < amount:
            return f"it has {left} {resource} free in all, not {amount}"
        most = sum(min(max(free[slot], 0), topology.units[slot].max_unit) for slot in slots)
        if most < amount:
            return f"it gives one instance at most {most} {resource} in all (max_unit)"
    return "what is free is split so that the parts do not all fit at once"
