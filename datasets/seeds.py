"""Seeds derived from a position in the run, so that no generator's state needs saving.

Stored runs resume on these numbers: changing the derivation is a change of format.
"""

import hashlib


def derive(seed: int, purpose: str, *position: int) -> int:
    """A 64-bit seed that depends on nothing but the arguments."""
    digest = hashlib.blake2b(f"{seed} {purpose} {position}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")
