"""Turns a request's text or messages into token ids, with the tokenizer and template of one model card."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from warmroute.protocol.card import ModelCard
from warmroute.protocol.errors import RequestError
from warmroute.text.template import ChatTemplate
from warmroute.text.tokenizer import Tokenizer


class PromptEncoder:
    """Slow to construct: do that in a thread."""

    def __init__(self, card: ModelCard) -> None:
        self.context_tokens = card.context_tokens
        self._tokenizer = Tokenizer(card.tokenizer_json)
        self._template = ChatTemplate(card.chat_template, card.special_tokens)

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        return self._template.render(messages, variables)

    def encode(self, text: str, *, add_special_tokens: bool, param: str) -> list[int]:
        if len(text) > self.context_tokens * self._tokenizer.max_token_chars:
            raise RequestError(
                f"the prompt has {len(text)} characters, too many for the context of {self.context_tokens} tokens: "
                "shorten it",
                param=param,
            )
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def check_ids(self, token_ids: Iterable[int], *, param: str) -> None:
        highest = self._tokenizer.max_token_id
        for token_id in token_ids:
            if not 0 <= token_id <= highest:
                raise RequestError(f"{param} has the token id {token_id}: this model's are 0 to {highest}", param=param)
