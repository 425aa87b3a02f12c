"""What a request hands to cloud-init. No message quotes it, since it may be a secret."""

import msgspec

from reserver.errors import BadInput
from reserver.model import limits, validation


class Seed(msgspec.Struct, frozen=True, omit_defaults=True):
    ssh_keys: tuple[str, ...] = ()
    user_data: str | None = None

    def __repr__(self) -> str:
        return "<seed>"


def check_user_data(text: str, where: str) -> None:
    validation.name(text, where, len(text))
    if (size := len(text.encode())) > limits.USER_DATA_BYTES:
        raise BadInput(f"{where}: is {size:,} bytes long; the limit is {limits.USER_DATA_BYTES:,}")
    first, *rest = map(str.strip, text.strip().split("\n"))
    if "#cloud-config" in rest and first.startswith(("---", "```", "# ")):
        raise BadInput(f"{where}: cloud-init would ignore it: #cloud-config is not its first line")


def check_ssh_key(text: str, where: str) -> None:
    # cryptography is slow to import.
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.serialization import load_ssh_public_key

    if "PRIVATE KEY" in text:
        raise BadInput(f"{where}: is a private key; give the public one, whose file ends in .pub")
    if len(validation.name(text, where, limits.SSH_KEY_LENGTH).strip().splitlines()) > 1:
        raise BadInput(f"{where}: has several lines; give each key by itself")
    try:
        load_ssh_public_key(text.strip().encode())
    except (ValueError, UnsupportedAlgorithm, NotImplementedError):
        raise BadInput(
            f"{where}: is not an OpenSSH public key, which is one line such as "
            "'ssh-ed25519 AAAA... comment'"
        ) from None
