# A small fleet to try Reserver on: reserver fleet import etc/fleet.yaml
hosts:
  - &plain
    name: node-01
    zone: az1
    rack: r1
    inventory:
      VCPU: {total: 32, reserved: 2, allocation_ratio: 4}
      MEMORY_MB: 131072
      DISK_GB: 1000
  - {<<: *plain, name: node-02, rack: r2}
  - {<<: *plain, name: node-03, rack: r3}

  - name: gpu-01
    zone: az1
    rack: r3
    aggregates: [training]
    traits: [HW_CPU_X86_AVX2]
    inventory: {DISK_GB: 2000}
    children:
      - &numa
        name: numa0
        inventory: {VCPU: 32, MEMORY_MB: 131072}
        children:
          - {name: gpu0, inventory: {VGPU: 1}, traits: [CUSTOM_A100]}
          - {name: gpu1, inventory: {VGPU: 1}, traits: [CUSTOM_A100]}
      - {<<: *numa, name: numa1}
