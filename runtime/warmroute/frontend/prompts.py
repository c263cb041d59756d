"""Turns a request's text or messages into token ids, with the tokenizer and template of one model card."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from msgspec.structs import replace

from warmroute.protocol.card import ModelCard
from warmroute.protocol.errors import RequestError, prompt_too_long
from warmroute.text.segments import SegmentCache
from warmroute.text.template import ChatTemplate
from warmroute.text.tokenizer import Tokenizer

# For text that need not fit the context. A million tokens take seconds, and a gigabyte while they are made.
MAX_TOKENIZED_CHARS = 4 << 20


@dataclass(frozen=True)
class Truncation:
    kept_tokens: int
    # The side that is cut off. As in vLLM, None is the left, but spares what the tokenizer added, such as BOS.
    side: Literal["left", "right"] | None = "left"

    def apply(self, token_ids: list[int], *, added_tokens: int = 0) -> list[int]:
        if self.side == "right" or len(token_ids) <= self.kept_tokens:
            return token_ids[: self.kept_tokens]
        spared = 0 if self.side else min(added_tokens, self.kept_tokens)
        return token_ids[:spared] + token_ids[len(token_ids) - self.kept_tokens + spared :]


def _no_tokenizer() -> RequestError:
    return RequestError("this model's engine has no tokenizer: use /v1/chat/completions", param="model")


class PromptEncoder:
    """Slow to construct: do that in a thread."""

    def __init__(self, card: ModelCard) -> None:
        self._tokenizer = Tokenizer(card.tokenizer_json) if card.tokenizer_json else None
        self.card = replace(card, tokenizer_json="")
        self._template = self._tool_template = ChatTemplate(
            card.chat_template, card.special_tokens, card.content_format
        )
        if card.tool_template:
            self._tool_template = ChatTemplate(card.tool_template, card.special_tokens, card.content_format)
        self.is_quick = self._tokenizer is not None and self._tokenizer.is_compiled
        self._segments = SegmentCache(self._tokenizer, self._sample_chat()) if self._tokenizer else None

    @property
    def tokenizer(self) -> Tokenizer:
        return self.need_tokenizer()

    def need_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise _no_tokenizer()
        return self._tokenizer

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        return (self._tool_template if variables.get("tools") else self._template).render(messages, variables)

    def encode(
        self, text: str, *, add_special_tokens: bool, param: str, truncation: Truncation | None = None
    ) -> list[int]:
        """For a prompt. No more is tokenized than could fit the context."""
        if truncation:
            # With a margin, since the word at the cut is tokenized differently.
            chars = (truncation.kept_tokens + 2) * self.tokenizer.max_token_chars
            text = text[:chars] if truncation.side == "right" else text[-chars:]
            token_ids = self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
            return truncation.apply(token_ids, added_tokens=self.tokenizer.opening_tokens * add_special_tokens)
        self.check_length(len(text), param=param)
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def encode_chat(self, text: str, cache_salt: str | None) -> Sequence[int]:
        """As `encode` without special tokens or truncation, but quick for messages that it has seen."""
        self.check_length(len(text), param="messages")
        if self._segments is None:
            raise _no_tokenizer()
        return self._segments.encode(text, cache_salt)

    def check_length(self, chars: int, *, param: str) -> None:
        if self._tokenizer and chars > self.card.context_tokens * self._tokenizer.max_token_chars:
            fewest_tokens = -(-chars // self._tokenizer.max_token_chars)
            raise prompt_too_long(fewest_tokens, self.card.context_tokens, param=param, is_exact=False)

    def encode_any(self, text: str, *, add_special_tokens: bool, param: str) -> list[int]:
        """For a client that only wants the tokens."""
        if len(text) > MAX_TOKENIZED_CHARS:
            message = f"the text has {len(text)} characters: at most {MAX_TOKENIZED_CHARS} are tokenized at once"
            raise RequestError(message, param=param)
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def decode(self, token_ids: Sequence[int]) -> str:
        return self.tokenizer.decode(token_ids)

    def check_ids(self, token_ids: Iterable[int], *, param: str) -> None:
        highest = self._tokenizer.max_token_id if self._tokenizer else 2**31
        for token_id in token_ids:
            if not 0 <= token_id <= highest:
                raise RequestError(f"{param} has the token id {token_id}: this model's are 0 to {highest}", param=param)

    def _sample_chat(self) -> str:
        try:
            return self.render([{"role": role, "content": "a"} for role in ("user", "assistant", "user")], {})
        except RequestError:
            return self.card.chat_template or ""
