"""What an order tells an agent about the ledger's inventory of its host."""

import msgspec

from reserver.model.specs.host import Allocations, Inventory, Provider

WHOLE_HOST = ""


class Ceiling(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """The ledger's figures for one resource class, on one provider or summed over several."""

    total: int
    capacity: int
    reserved: int = 0
    providers: int = 1

    def applied_to(self, total: int) -> int:
        """The capacity that the same reserved amount and ratio give to another total."""
        usable = self.total - self.reserved
        return max(total - self.reserved, 0) * self.capacity // usable if usable > 0 else 0


# By provider path and class. WHOLE_HOST has the sums of the classes that several providers have.
Ceilings = dict[str, dict[str, Ceiling]]


def ceilings_of(host: str, tree: Provider, allocations: Allocations) -> Ceilings:
    """Only those that concern these allocations, so that an order does not grow with the tree."""
    ceilings: Ceilings = {}
    by_class: dict[str, list[Inventory]] = {r: [] for each in allocations.values() for r in each}
    for path, provider in tree.walk(host):
        for resource, each in provider.inventory.items():
            if resource in by_class:
                by_class[resource].append(each)
                if resource in allocations.get(path, ()):
                    ceiling = Ceiling(each.total, each.capacity, each.reserved)
                    ceilings.setdefault(path, {})[resource] = ceiling
    for resource, several in by_class.items():
        if len(several) > 1:
            ceilings.setdefault(WHOLE_HOST, {})[resource] = Ceiling(
                sum(each.total for each in several),
                sum(each.capacity for each in several),
                sum(each.reserved for each in several),
                len(several),
            )
    return ceilings
