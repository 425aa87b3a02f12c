"""The driver for QEMU and KVM through libvirt, with the domain XML and disks that it makes."""
