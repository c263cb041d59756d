"""What the router knows of a prompt: its block hashes, and how much of it each worker holds."""

from collections.abc import Sequence

from warmroute.routing.hashing import block_hashes, root_hash
from warmroute.routing.workers import WorkerState


class Prefix:
    """A prompt's block hashes, computed once for each block size in the fleet."""

    def __init__(
        self, token_ids: Sequence[int], salt: str | None, *, is_guessed: bool = False, can_hit: bool = True
    ) -> None:
        """Guessed ids stand in for those of a chat that the worker will render."""
        self.tokens = len(token_ids)
        self.is_guessed = is_guessed
        self._token_ids = token_ids if can_hit else ()
        self._root = root_hash(salt)
        self._hashes: dict[int, list[int]] = {}

    def hashes(self, block_size: int) -> list[int]:
        """Of the blocks that can be hits. An engine always computes the last token, since it needs its logits."""
        if block_size not in self._hashes:
            hashes = self._hashes[block_size] = block_hashes(self._token_ids, block_size, self._root)
            del hashes[(self.tokens - 1) // block_size :]
        return self._hashes[block_size]

    def new_tokens(self, workers: Sequence[WorkerState]) -> list[int]:
        """The part of the prompt that each worker would have to compute. For a distrusted one, that is all of it."""
        news, size, blocks = [], 0, 0
        for worker in workers:
            index = worker.guessed_index if self.is_guessed else worker.index
            if index.block_size != size:
                size = index.block_size
                hashes = self.hashes(size)
            # Most workers hold the same opening and no more, so the last answer is a good guess.
            blocks = index.estimate_blocks(hashes, blocks)
            news.append(self.tokens - blocks * size if worker.audit.is_trusted else self.tokens)
        return news

    def new_tokens_on(self, worker: WorkerState) -> int:
        """By that worker's index alone, trusted or not."""
        size = worker.index.block_size
        return self.tokens - size * worker.index.estimate_blocks(self.hashes(size), 0)
