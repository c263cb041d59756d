"""The transformers engine for a model that embeds or reranks: an adapter on the sentence-transformers library."""

import logging
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from typing import Any

import sentence_transformers
import torch
import transformers
from msgspec.structs import replace

from warmroute.engines.cards import card_from_tokenizer
from warmroute.engines.engine import EngineSettings
from warmroute.engines.fingerprint import unchanged_while_loading
from warmroute.engines.flags import EngineFlags, count, json_object
from warmroute.engines.model_files import fetch_model, model_source
from warmroute.engines.pooling import PoolingEngine, Tokens, add_task_flags, uncached_info
from warmroute.engines.start_timer import START
from warmroute.protocol.errors import RequestError, SetupError, first_line
from warmroute.protocol.pooling import PoolingOptions, PoolingTask
from warmroute.protocol.requests import TokenRequest

_log = logging.getLogger(__name__)

# With its padding. A CPU gains nothing from a larger batch.
_BATCH_TOKENS = 2048
# Tokens are shorter than this, so of a text that is far too long, only an end need be tokenized.
_MAX_TOKEN_CHARS = 128


def read_pooling_flags(args: Sequence[str]) -> Namespace:
    parser = EngineFlags("transformers")
    parser.add_argument("--dtype", default="auto", choices=["auto", "float32", "float", "bfloat16", "float16", "half"])
    parser.add_argument("--trust-remote-code", action="store_true")
    parser.add_argument("--max-num-seqs", type=count, default=32)
    parser.add_argument("--hf-overrides", type=json_object, default={})
    add_task_flags(parser.add_argument)
    flags = parser.read(args)
    if others := sorted(flags.hf_overrides.keys() - {"is_matryoshka", "matryoshka_dimensions"}):
        raise SetupError(f"the transformers engine cannot override {others[0]} of such a model: use the vllm engine")
    return flags


class SentenceTransformersEngine(PoolingEngine):
    """Runs a `SentenceTransformer` or a `CrossEncoder`, for machines on which vLLM does not run."""

    name = "transformers"
    needs_warm_up = True

    def __init__(self, model: str, settings: EngineSettings, task: PoolingTask) -> None:
        super().__init__()
        flags = read_pooling_flags(settings.args)
        folder = fetch_model(model, flags.revision, weights=True)
        START.reach("load")
        self.accelerator = "cuda" if torch.cuda.is_available() else "cpu"
        transformers.logging.disable_progress_bar()
        kind = sentence_transformers.SentenceTransformer if task == "embed" else sentence_transformers.CrossEncoder
        with unchanged_while_loading(model):
            source = f"{model_source(model, folder)} {flags.hf_overrides or ''}".strip()
            try:
                self._model = kind(
                    str(folder),
                    device=self.accelerator,
                    trust_remote_code=flags.trust_remote_code,
                    model_kwargs={"dtype": "float32" if flags.dtype == "auto" else flags.dtype},
                ).eval()
            except Exception as error:
                message = f"sentence-transformers cannot load {model} ({first_line(error)}): try the vllm engine"
                raise SetupError(message) from error
        if task == "score" and self._model.num_labels != 1:
            raise SetupError(f"{model} is a classifier, which no route here serves: use a reranker with one score")
        if task == "score" and ("message" in self._model.modalities or len(self._model) > 1):
            raise SetupError(f"{model} is a reranker with a template or a head of its own: use the vllm engine")
        if prefix := self._model.prompts.get(self._model.default_prompt_name):
            _log.warning("as in vLLM, clients have to put this model's default prompt %r before their texts", prefix)
        self._config = self._model.transformers_model.config.to_dict() | flags.hf_overrides
        self._tokenizer, longest = self._model.tokenizer, self._model.max_seq_length
        if (context := flags.max_model_len or longest) > max(longest, self._config.get("max_position_embeddings", 0)):
            raise SetupError(f"--max-model-len is {context}, but {model} reads at most {longest} tokens: lower it")
        card = card_from_tokenizer(self._tokenizer, source=source, generation={}, context_tokens=context)
        if task == "embed":
            card = replace(card, tasks=("embed", "score"), embedding_size=self._model.get_embedding_dimension())
        # It keeps no cache, so a salt asks for nothing that it does not do.
        self.card = card if task == "embed" else replace(card, tasks=("score",))
        self.info = uncached_info(flags.max_num_seqs)

    def shortened(self, text: str, max_tokens: int) -> str:
        if not max_tokens:
            return text
        start = self._ample_end(text, max_tokens, is_left=False)
        spans = self._tokenizer(start, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
        return text[: spans[max_tokens - 1][1]] if len(spans) > max_tokens else text

    def tokenize(self, text: str | list[int], query: str | None, options: PoolingOptions) -> Tokens:
        # One token over the context is enough to have it refused.
        context_tokens, asked = self.card.context_tokens, options.truncate_prompt_tokens
        kept = context_tokens + 1 if asked is None else context_tokens if asked < 0 else asked
        is_left = asked is not None and options.truncation_side == "left"
        span = slice(-kept, None) if is_left else slice(kept)
        if isinstance(text, list):
            return Tokens(text[span])
        # As in vLLM, a pair loses tokens from its longer text unless a side is named, and is then cut as a whole.
        is_sliced = query is not None and asked is not None and options.truncation_side is not None
        self._tokenizer.truncation_side = "left" if is_left else "right"
        found = self._tokenizer(
            *(self._ample_end(each, kept, is_left=is_left) for each in (query, text) if each is not None),
            add_special_tokens=options.add_special_tokens is not False,
            truncation=not is_sliced,
            max_length=None if is_sliced else kept,
            verbose=False,
        )
        type_ids = found.get("token_type_ids")
        return Tokens(found["input_ids"][span], type_ids and type_ids[span])

    async def compute(self, inputs: list[Tokens], request: TokenRequest) -> list[list[float]]:
        assert request.pooling
        options = request.pooling.options
        self._check_dimensions(options.dimensions)
        # Inputs of like length go together, since each is padded to the longest.
        order = sorted(range(len(inputs)), key=lambda place: -len(inputs[place].ids))
        rows: dict[int, list[float]] = {}
        while order:
            size = max(1, _BATCH_TOKENS // len(inputs[order[0]].ids))
            batch, order = order[:size], order[size:]
            computed = await self.in_thread(partial(self._forward, [inputs[place] for place in batch], options))
            rows.update(zip(batch, computed, strict=True))
            self.steps += 1
        return [rows[place] for place in range(len(inputs))]

    def _ample_end(self, text: str, tokens: int, *, is_left: bool) -> str:
        """Returns the end of a long text that has the kept tokens. White space can be long and make none."""
        chars = (tokens + 1) * _MAX_TOKEN_CHARS
        end = text[-chars:] if is_left else text[:chars]
        return end if len(end) == len(text) or len(self._tokenizer.tokenize(end)) > tokens + 1 else text

    def _check_dimensions(self, dimensions: int | None) -> None:
        sizes = self._config.get("matryoshka_dimensions")
        if dimensions and not (sizes or self._config.get("is_matryoshka")):
            remedy = """leave dimensions out, or if it was, add --hf-overrides '{"is_matryoshka": true}'"""
            raise RequestError(f"this model was not trained for shorter vectors: {remedy}", param="dimensions")
        if dimensions and dimensions not in (sizes or range(1, self.card.embedding_size + 1)):
            allowed = f"one of {sizes}" if sizes else f"at most {self.card.embedding_size}"
            raise RequestError(f"dimensions is {dimensions}: it can be {allowed}", param="dimensions")

    def _forward(self, batch: list[Tokens], options: PoolingOptions) -> list[list[float]]:
        columns: dict[str, Any] = {"input_ids": [each.ids for each in batch]}
        if all(each.type_ids for each in batch):
            columns["token_type_ids"] = [each.type_ids for each in batch]
        features = dict(self._tokenizer.pad(columns, return_tensors="pt").to(self.accelerator))
        # A vector is shortened before it is normalized.
        modules = [each for each in self._model if type(each).__name__ != "Normalize"]
        with torch.inference_mode():
            for module in modules:
                features = module(features)
            if "embed" in self.card.tasks:
                values = features["sentence_embedding"][:, : options.dimensions].float()
                normalizes = (
                    len(modules) < len(self._model) if options.use_activation is None else options.use_activation
                )
                values = torch.nn.functional.normalize(values) if normalizes else values
            else:
                values = features["scores"].float().reshape(-1, 1)
                values = values if options.use_activation is False else self._model.activation_fn(values)
        rows: list[list[float]] = values.tolist()
        return rows
