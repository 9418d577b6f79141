"""Every random draw is named, never taken from a shared stream, so order and resuming cannot change it."""

import hashlib


def derive_seed(*name: int | str) -> int:
    """A 63-bit seed for a name such as (seed, "rollout", step, prompt, sample); the same on every machine."""
    digest = hashlib.blake2b(repr(name).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
