"""Our own block hashes. Each is chained to the one before, so it stands for the whole prefix up to its block."""

from array import array
from collections.abc import Sequence

import msgspec
from xxhash import xxh3_64_intdigest


def root_hash(salt: str | None, adapter: str | None = None) -> int:
    """Where a chain starts. Prompts with different salts or adapters share no block."""
    return xxh3_64_intdigest(msgspec.msgpack.encode((salt, adapter)))


def block_hashes(token_ids: Sequence[int], block_size: int, parent: int) -> list[int]:
    """One hash for each whole block."""
    tokens = memoryview(array("I", token_ids))
    hashes = []
    for end in range(block_size, len(tokens) + 1, block_size):
        parent = xxh3_64_intdigest(tokens[end - block_size : end], parent)
        hashes.append(parent)
    return hashes
