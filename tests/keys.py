"""An SSH key pair for tests."""

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

_KEY = Ed25519PrivateKey.from_private_bytes(bytes(range(32)))  # so that a fuzz run repeats
_PUBLIC = serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
_PRIVATE = serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH

PUBLIC = f"{_KEY.public_key().public_bytes(*_PUBLIC).decode()} me@laptop"
PRIVATE = _KEY.private_bytes(*_PRIVATE, serialization.NoEncryption()).decode()
