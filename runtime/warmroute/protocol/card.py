"""What a frontend must know of a model to prepare its prompts, so that it needs no model files of its own."""

import hashlib

import msgspec


class ModelCard(msgspec.Struct, frozen=True):
    # The model and its revision. Part of the digest, so that a stream never moves between different weights.
    source: str
    tokenizer_json: str
    chat_template: str | None
    # Template variables such as bos_token.
    special_tokens: dict[str, str]
    eos_token_ids: tuple[int, ...]
    context_tokens: int

    def digest(self) -> str:
        return hashlib.sha256(msgspec.msgpack.encode(self, order="deterministic")).hexdigest()[:32]
