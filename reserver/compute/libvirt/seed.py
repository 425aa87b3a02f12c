"""The NoCloud seed, a small ISO 9660 volume from which cloud-init sets a guest up."""

import io
import re

import pycdlib
import yaml

from reserver.model.messages.orders import Order
from reserver.model.specs.seed import Seed

_LABEL_LENGTH = 63


def volume(order: Order) -> bytes:
    seed = order.seed or Seed()
    meta_data: dict[str, object] = {
        "instance-id": order.instance,
        "local-hostname": host_name(order),
    }
    if seed.ssh_keys:
        meta_data["public-keys"] = [each.strip() for each in seed.ssh_keys]
    files = {"meta-data": yaml.safe_dump(meta_data, width=2**20), "user-data": seed.user_data or ""}
    iso, written = pycdlib.PyCdlib(), io.BytesIO()
    iso.new(interchange_level=3, joliet=3, rock_ridge="1.09", vol_ident="cidata")
    for name, text in files.items():
        content, short = text.encode(), f"/{name.replace('-', '').upper()}.;1"
        iso.add_fp(io.BytesIO(content), len(content), short, name, f"/{name}")
    iso.write_fp(written)
    iso.close()
    return written.getvalue()


def host_name(order: Order) -> str:
    """The instance's name as one DNS label."""
    label = re.sub("[^a-z0-9]+", "-", order.name.lower()).strip("-")[:_LABEL_LENGTH].rstrip("-")
    return label if re.search("[a-z]", label) else f"vm-{order.instance[:8]}"
