# Named sizes: reserver flavor import etc/flavors.yaml, then reserver boot --flavor small
flavors:
  - name: small
    resources: {VCPU: 2, MEMORY_MB: 4096, DISK_GB: 20}

  - name: a100
    resources: {DISK_GB: 100}
    parts:
      cpu: {resources: {VCPU: 8, MEMORY_MB: 32768}}
      gpu: {resources: {VGPU: 1}, traits: [CUSTOM_A100]}
    same_subtree: [[cpu, gpu]]
