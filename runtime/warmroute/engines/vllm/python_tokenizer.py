"""The worker's view of a tokenizer that exists only as Python code, as Kimi's does. A frontend cannot run one."""

from collections.abc import Callable, Sequence
from typing import Any

from warmroute.text.tokenizer import Tokenizer


class PythonTokenizer(Tokenizer):
    """Has what a worker needs to turn an answer into text."""

    def __init__(self, tokenizer: Any) -> None:
        self._inner = tokenizer
        self._special_ids = frozenset(tokenizer.all_special_ids)
        self.added_tokens = {token_id: text for text, token_id in tokenizer.get_added_vocab().items()}
        self._anchor_ids = self.encode("a", add_special_tokens=False)
        self._anchor_chars = len(self.decode(self._anchor_ids))

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return list(self._inner.encode(text, add_special_tokens=add_special_tokens))

    def decode(self, token_ids: Sequence[int]) -> str:
        # As vLLM does it. A model can have more embeddings than its tokenizer has tokens.
        return str(self._inner.convert_tokens_to_string(list(map(self.piece, token_ids))))

    def piece(self, token_id: int) -> str:
        return self._inner.convert_ids_to_tokens([token_id])[0] or ""

    def is_special(self, token_id: int) -> bool:
        return token_id in self._special_ids

    def decode_stream(self, context_ids: list[int], *, skip_special_tokens: bool) -> Callable[[int], str | None]:
        context, held = context_ids[-1:], []

        def step(token_id: int) -> str | None:
            nonlocal context, held
            if skip_special_tokens and self.is_special(token_id):
                return None
            held.append(token_id)
            if (text := self.decode(context + held)).endswith("\ufffd"):
                return None
            text, context, held = text[len(self.decode(context)) :], held, []
            return text

        return step
