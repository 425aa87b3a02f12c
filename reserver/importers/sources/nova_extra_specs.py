"""Turns a Nova flavor's extra specs into the fields of a request.

It asks for what Nova asks Placement for, and for the NUMA nodes that Nova's NUMA filter then wants.
"""

import math
import re
from collections.abc import Mapping
from typing import Any, TypeVar

from reserver.errors import BadInput
from reserver.importers.sources import capabilities
from reserver.model import limits, validation
from reserver.model.specs.request import Resources
from reserver.model.validation import quoted

T = TypeVar("T")
Specs = dict[str, str]

_GROUPED = re.compile(r"(resources|trait)([a-zA-Z0-9_-]{0,64}):(.+)")
_PAGE = re.compile(r"([1-9][0-9]{0,9}) ?(?:([KMG])i?B?)?", re.IGNORECASE)
_MASK_RULE = re.compile(r"(\^?) *([0-9]{1,4})(?: *- *([0-9]{1,4}))?")
_ORDINARY_KIB, _LARGE_KIB = 4, 2048
_TRUE = ("1", "t", "true", "on", "y", "yes")
# The trait that each value of a property asks for. A value that asks for none has None.
_TRAITS: dict[str, dict[str, str | None]] = {
    "hw:cpu_thread_policy": {
        "isolate": "!HW_CPU_HYPERTHREADING",
        "require": "HW_CPU_HYPERTHREADING",
        "prefer": None,
    },
    "hw:maxphysaddr_mode": {
        "passthrough": "COMPUTE_ADDRESS_SPACE_PASSTHROUGH",
        "emulate": "COMPUTE_ADDRESS_SPACE_EMULATED",
    },
    "hw:pci_numa_affinity_policy": {"socket": "COMPUTE_SOCKET_PCI_NUMA_AFFINITY"},
    "hw:tpm_version": {"1.2": "COMPUTE_SECURITY_TPM_1_2", "2.0": "COMPUTE_SECURITY_TPM_2_0"},
    "os:secure_boot": {
        "required": "COMPUTE_SECURITY_UEFI_SECURE_BOOT",
        "optional": None,
        "disabled": None,
    },
}
_TPM_MODELS = {"tpm-tis": "COMPUTE_SECURITY_TPM_TIS", "tpm-crb": "COMPUTE_SECURITY_TPM_CRB"}
_ENCRYPTION_MODELS = {
    "amd-sev": "HW_CPU_X86_AMD_SEV",
    "amd-sev-es": "HW_CPU_X86_AMD_SEV_ES",
    "amd-sev-snp": "HW_CPU_X86_AMD_SEV_SNP",
}


def request_fields(size: Resources, specs: Specs, notes: list[str]) -> dict[str, Any]:
    """Each property that is understood is removed from `specs`."""
    groups = _request_groups(specs, notes)
    overridden = {resource for group in groups.values() for resource in group["resources"]}
    if overridden & {"VCPU", "PCPU"}:
        overridden |= {"VCPU", "PCPU"}
    else:
        size = _pinned(size, specs)
    fields = groups.pop("", {"resources": {}, "traits": []})
    # A class that a property names replaces the flavor's own figure, and 0 takes it away.
    fields["resources"] |= {k: v for k, v in size.items() if k not in overridden}
    for group in (fields, *groups.values()):
        group["resources"] = {k: v for k, v in group["resources"].items() if v}
    resources = fields["resources"]
    confined = "PCPU" in resources or "hw:pmem" in specs
    _add_features(resources, fields["traits"], specs)
    parts = {f"group{suffix}": group for suffix, group in groups.items() if any(group.values())}
    if specs.get("group_policy") in ("isolate", "none"):
        fields["isolate"] = specs.pop("group_policy") == "isolate" and len(parts) > 1
    if node := _numa(resources, specs, confined, notes):
        # Placement knows no NUMA nodes, so nothing there says that a host lacks them.
        parts["numa"], fields["allow_flat"] = node, True
    return {k: v for k, v in (fields | {"parts": parts}).items() if v}


def _request_groups(specs: Specs, notes: list[str]) -> dict[str, dict[str, Any]]:
    """Nova logs and skips a property of these that it cannot use."""
    groups: dict[str, dict[str, Any]] = {}
    for name in sorted(specs):
        if match := _GROUPED.fullmatch(name):
            group = groups.setdefault(match[2], {"resources": {}, "traits": []})
            value, possible = specs.pop(name), validation.POSSIBLE_NAMES
            try:
                if match[1] == "resources":
                    resource = validation.resource_class(match[3], name, possible)
                    group["resources"][resource] = _whole(value, name, 0)
                else:
                    prefix = _choice({"required": "", "forbidden": "!"}, value, name)
                    group["traits"].append(prefix + validation.trait(match[3], name, possible))
            except BadInput as error:
                notes.append(f"Warning: skipped the property {error}".rstrip("?"))
    return groups


def _pinned(size: Resources, specs: Specs) -> Resources:
    """The size, with the CPUs that `hw:cpu_policy` dedicates counted as PCPU."""
    cpus, policy = size["VCPU"], specs.pop("hw:cpu_policy", "shared")
    pinned = _choice({"shared": 0, "dedicated": cpus, "mixed": 0}, policy, "hw:cpu_policy")
    if policy == "mixed":
        masks = [
            each for each in ("hw:cpu_dedicated_mask", "hw:cpu_realtime_mask") if each in specs
        ]
        if not masks:
            raise BadInput("hw:cpu_policy: mixed needs hw:cpu_dedicated_mask")
        pinned = _count_in_mask(specs.pop(masks[0]), cpus, masks[0])
    emulator = pinned > 0 and specs.get("hw:emulator_threads_policy") == "isolate"
    return size | {"VCPU": cpus - pinned, "PCPU": pinned + emulator}


def _count_in_mask(mask: str, cpus: int, name: str) -> int:
    """Count the CPUs in a mask such as 0-3,^1. One that begins with ^ excludes from them all."""
    chosen: dict[str, set[int]] = {"": set(), "^": set()}
    for rule in filter(None, map(str.strip, mask.split(","))):
        if not (match := _MASK_RULE.fullmatch(rule)):
            raise BadInput(f"{name}: expected CPU numbers such as 0-3,^1, got {quoted(mask)}")
        chosen[match[1]].update(range(int(match[2]), int(match[3] or match[2]) + 1))
    if mask.strip().startswith("^"):
        return cpus - sum(each < cpus for each in chosen["^"])
    return sum(each < cpus for each in chosen[""] - chosen["^"])


def _add_features(resources: Resources, traits: list[str], specs: Specs) -> None:
    if "hw:tpm_version" in specs:
        traits.append(_choice(_TPM_MODELS, specs.pop("hw:tpm_model", "tpm-tis"), "hw:tpm_model"))
    for name, by_value in _TRAITS.items():
        if specs.get(name) in by_value and (trait := by_value[specs.pop(name)]):
            traits.append(trait)
    if specs.pop("hw:mem_encryption", "").strip().lower() in _TRUE:
        name = "hw:mem_encryption_model"
        traits.append(_choice(_ENCRYPTION_MODELS, specs.pop(name, "amd-sev"), name))
        resources["MEM_ENCRYPTION_CONTEXT"] = 1
    for label in filter(None, map(str.strip, specs.pop("hw:pmem", "").split(","))):
        resource = "CUSTOM_PMEM_NAMESPACE_" + re.sub("[^0-9A-Za-z]+", "_", label).upper()
        resources[resource] = resources.get(resource, 0) + 1


def _numa(
    resources: Resources, specs: Specs, confined: bool, notes: list[str]
) -> dict[str, Any] | None:
    """Take the CPUs and memory out of `resources`, and return a part for the guest's nodes."""
    if resources.keys().isdisjoint({"VCPU", "PCPU", "MEMORY_MB"}):
        return None
    # In Nova a page size, pinned CPUs or persistent memory alone confine the guest to one node.
    if not confined and "hw:numa_nodes" not in specs and "hw:mem_page_size" not in specs:
        return None
    count = _whole(specs.pop("hw:numa_nodes", "1"), "hw:numa_nodes", 1, limits.PARTS)
    page_kib = _page_kib(specs.pop("hw:mem_page_size", "small"), notes)
    # The emulator's own CPU is on one node only.
    isolated = specs.get("hw:emulator_threads_policy") == "isolate" and "PCPU" in resources
    if isolated:
        del specs["hw:emulator_threads_policy"]
    apart = {"PCPU": 1} if isolated and count > 1 else {}
    node = {}
    for resource in ("VCPU", "PCPU", "MEMORY_MB"):
        if amount := resources.pop(resource, 0) - apart.get(resource, 0):
            divisor = count
            if resource == "MEMORY_MB" and page_kib != _ORDINARY_KIB:
                resource = capabilities.page_class(page_kib)
                amount, divisor = amount * 1024, count * page_kib
            node[resource] = math.ceil(amount / divisor)
            if amount % divisor:
                notes.append(f"Rounded {resource} up to the same whole number on each NUMA node")
    resources |= apart
    return {"resources": node, "count": count}


def _page_kib(value: str, notes: list[str]) -> int:
    if value.lower() == "large":
        notes.append("Took hw:mem_page_size=large as 2 MiB pages")
        return _LARGE_KIB
    if value.lower() == "any":
        notes.append("Took hw:mem_page_size=any as ordinary pages")
    if value.lower() in ("small", "any"):
        return _ORDINARY_KIB
    if match := _PAGE.fullmatch(value):
        kib = int(match[1]) << 10 * "KMG".index((match[2] or "K").upper())
        if kib >= _ORDINARY_KIB and kib.bit_count() == 1:
            return kib
    expected = "small, large, any or a page size such as 2MB"
    raise BadInput(f"hw:mem_page_size: expected {expected}, got {quoted(value)}")


def _whole(value: str, name: str, least: int, most: int = limits.AMOUNT) -> int:
    number = int(value) if re.fullmatch(r"\s*[0-9]{1,12}\s*", value) else value
    return validation.whole(number, name, least, most)


def _choice(meanings: Mapping[str, T], value: str, name: str) -> T:
    if value not in meanings:
        raise BadInput(f"{name}: expected {' or '.join(meanings)}, got {quoted(value)}")
    return meanings[value]
