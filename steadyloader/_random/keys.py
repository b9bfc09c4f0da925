"""Keys: the numbers that all randomness, and the name of each shared table, are derived from."""

import hashlib


def derive(*parts: int | str) -> int:
    """Return a 63-bit key that is unrelated to the key of any other parts."""
    text = "/".join(map(str, parts)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little") >> 1
