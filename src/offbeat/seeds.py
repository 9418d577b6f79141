"""Every random draw is named, never taken from a shared stream, so order and resuming cannot change it."""

import hashlib


def derive_seed(*name: int | str) -> int:
    """Hash a name such as (seed, "rollout", step, prompt, sample) to a 63-bit seed, alike on every machine."""
    digest = hashlib.blake2b(repr(name).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
