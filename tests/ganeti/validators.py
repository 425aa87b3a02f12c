"""A script for Debian's Python, which passes answers through the checks of Ganeti's master."""

import json
import sys
from types import SimpleNamespace

from ganeti import opcodes
from ganeti.masterd import iallocator


def _new_instance(request):
    same = ("name", "memory", "spindle_use", "disks", "disk_template", "tags", "nics", "vcpus")
    return iallocator.IAReqInstanceAlloc(
        **{name: request[name] for name in same},
        group_name=request.get("group_name"),
        node_whitelist=request.get("restrict-to-nodes"),
        os="debootstrap",
        hypervisor="kvm",
    )


def _request(request):
    match request["type"]:
        case "allocate":
            return _new_instance(request)
        case "multi-allocate":
            instances = [_new_instance(each) for each in request["instances"]]
            return iallocator.IAReqMultiInstanceAlloc(instances=instances)
        case "allocate-secondary":
            return iallocator.IAReqInstanceAllocateSecondary(name=request["name"])
        case "relocate":
            return iallocator.IAReqRelocate(
                inst_uuid=request["name"], relocate_from_node_uuids=request["relocate_from"]
            )
        case "node-evacuate":
            return iallocator.IAReqNodeEvac(
                instances=request["instances"],
                evac_mode=request["evac_mode"],
                ignore_soft_errors=None,
            )
    return iallocator.IAReqGroupChange(
        instances=request["instances"], target_groups=request["target_groups"]
    )


def _complaint(message, answer):
    master = iallocator.IAllocator.__new__(iallocator.IAllocator)
    master.req = _request(message["request"])
    master.in_data, master.out_text = message, json.dumps(answer)
    # Names stand for UUIDs.
    master.cfg = SimpleNamespace(
        GetNodeNames=list,
        GetInstanceInfo=lambda name: SimpleNamespace(
            primary_node=message["instances"][name]["nodes"][0]
        ),
    )
    try:
        master._ValidateResult()
        if master.success and message["request"]["type"] in ("node-evacuate", "change-group"):
            for job in master.result[2]:
                for opcode in job:
                    opcodes.OpCode.LoadOpCode(opcode).Validate(True)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


if __name__ == "__main__":
    json.dump([_complaint(*pair) for pair in json.load(sys.stdin)], sys.stdout)
