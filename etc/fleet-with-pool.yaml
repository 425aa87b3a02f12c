hosts:
  - name: node-01
    aggregates: [on-nfs]
    inventory: {VCPU: 32, MEMORY_MB: 131072}
  - name: node-02
    aggregates: [on-nfs]
    inventory: {VCPU: 32, MEMORY_MB: 131072}
pools:
  - name: nfs-1
    aggregates: [on-nfs]
    inventory: {DISK_GB: {total: 1100, reserved: 100}}
