"""Our own block hashes. Each is chained to the one before, so it stands for the whole prefix up to its block."""

import struct
from array import array
from collections.abc import Sequence

import msgspec
from xxhash import xxh3_64_intdigest


def root_hash(salt: str | None, adapter: str | None = None) -> int:
    """Where a chain starts. Prompts with different salts or adapters share no block."""
    return xxh3_64_intdigest(msgspec.msgpack.encode((salt, adapter)))


def block_hashes(token_ids: Sequence[int], block_size: int, parent: int) -> list[int]:
    """One hash for each whole block."""
    tokens = array("I")
    if isinstance(token_ids, list):
        # A third quicker than any other way.
        tokens.fromlist(token_ids)
    else:
        tokens = array("I", token_ids)
    blocks = struct.Struct(f"{tokens.itemsize * block_size}s" * (len(tokens) // block_size)).unpack_from(tokens)
    hashes = [parent]
    # `map` reads each seed from the list that it is extending, which keeps the whole loop out of the interpreter.
    hashes.extend(map(xxh3_64_intdigest, blocks, hashes))
    return hashes[1:]
