"""The engine that runs on any CPU: an adapter on the continuous batching of transformers."""

import asyncio
import dataclasses
import itertools
from argparse import Namespace
from collections.abc import AsyncGenerator, Sequence
from typing import Any

import torch
import transformers
from msgspec.structs import replace

from warmroute.engines.cards import DEFAULT_CONTEXT_TOKENS, card_from_tokenizer
from warmroute.engines.engine import (
    Engine,
    EngineDiedError,
    EngineOutput,
    EngineSettings,
    Publish,
    refuse_banned_text,
    refuse_unsupported,
)
from warmroute.engines.fingerprint import unchanged_while_loading
from warmroute.engines.flags import EngineFlags, count
from warmroute.engines.generation_config import add_generation_flags, generation_defaults
from warmroute.engines.grammars import Vocabulary
from warmroute.engines.model_files import fetch_model, model_source
from warmroute.engines.pooling import add_task_flags
from warmroute.engines.start_timer import START
from warmroute.engines.transformers_batches import BatchedRequest, BatchHooks
from warmroute.engines.transformers_sampler import Sampler
from warmroute.protocol.errors import RequestError, SetupError, first_line
from warmroute.protocol.frames import EngineInfo
from warmroute.protocol.requests import TokenRequest

# The whole cache is allocated at the start, and has to hold the longest request.
_DEFAULT_MAX_CONTEXT_TOKENS = 8192
_STOPPED = "the batching thread of transformers has stopped"


def read_flags(args: Sequence[str]) -> Namespace:
    parser = EngineFlags("transformers")
    parser.add_argument("--dtype", default="auto", choices=["auto", "float32", "float", "bfloat16", "float16", "half"])
    parser.add_argument("--trust-remote-code", action="store_true")
    parser.add_argument("--block-size", type=count, default=32)
    parser.add_argument("--num-gpu-blocks-override", type=count)
    parser.add_argument("--max-num-seqs", type=count, default=32)
    parser.add_argument("--max-num-batched-tokens", type=count, default=256)
    parser.add_argument("--max-logprobs", type=int, default=20)
    add_generation_flags(parser)
    add_task_flags(parser.add_argument)
    return parser.read(args)


class TransformersEngine(Engine):
    """Runs a model with transformers, for machines on which vLLM does not run."""

    needs_warm_up = True
    seeds_by_position = True

    def __init__(self, model: str, settings: EngineSettings) -> None:
        flags = read_flags(settings.args)
        folder = fetch_model(model, flags.revision, weights=True)
        START.reach("load")
        defaults = generation_defaults(folder, flags)
        self.sampling_defaults = defaults.sampling
        self._max_logprobs: int = flags.max_logprobs
        self.accelerator = "cuda" if torch.cuda.is_available() else "cpu"
        dtype = "float32" if flags.dtype == "auto" and self.accelerator == "cpu" else flags.dtype
        transformers.logging.disable_progress_bar()
        with unchanged_while_loading(model):
            source = model_source(model, folder)
            try:
                trust = {"trust_remote_code": flags.trust_remote_code}
                tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **trust)
                network = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **trust)
            except Exception as error:
                raise SetupError(
                    f"transformers cannot load {model} ({first_line(error)}): "
                    "use a causal language model in safetensors"
                ) from error
        self._vocabulary_size: int = network.config.get_text_config().vocab_size

        longest = getattr(network.config.get_text_config(), "max_position_embeddings", DEFAULT_CONTEXT_TOKENS)
        context = flags.max_model_len or min(longest, _DEFAULT_MAX_CONTEXT_TOKENS)
        if context > longest:
            raise SetupError(f"--max-model-len is {context}, but {model} reads at most {longest} tokens: lower it")
        blocks = flags.num_gpu_blocks_override or 2 * (context // flags.block_size + 1)
        if blocks * flags.block_size <= context:
            raise SetupError(f"{blocks} cache blocks cannot hold {context} tokens: add blocks or lower --max-model-len")
        self.info = EngineInfo(flags.block_size, blocks, flags.max_num_seqs, has_kv_events=False)
        generation = network.generation_config.to_diff_dict()
        card = card_from_tokenizer(tokenizer, source=source, generation=generation, context_tokens=context)
        if not card.tokenizer_json:
            raise SetupError(f"{model} has a tokenizer that exists only as Python code: use the vllm engine")
        self.card = replace(defaults.apply(card), takes_cache_salt=False)
        self._vocabulary = Vocabulary(self.card, self._vocabulary_size)
        self._request_ids = itertools.count()
        try:
            self._start(network.to(self.accelerator), flags.max_num_batched_tokens)
        except Exception as error:
            raise SetupError(f"transformers cannot batch {model} ({first_line(error)}): try the vllm engine") from error

    def _start(self, network: Any, max_batch_tokens: int) -> None:
        self._manager = network.init_continuous_batching(
            transformers.GenerationConfig(do_sample=False, eos_token_id=-1),
            transformers.ContinuousBatchingConfig(
                page_size=self.info.block_size,
                num_blocks=self.info.total_blocks,
                max_batch_tokens=max_batch_tokens,
                max_requests_per_batch=self.info.max_running,
                # The hooks have to run in every step, and before the next one is planned.
                use_cuda_graph=False,
                use_async_batching=False,
            ),
        )
        START.reach("warm-up")
        self._manager.warmup()
        self._hooks = BatchHooks(network, self._manager.batch_processor)
        self._manager.start()

    async def generate(self, request: TokenRequest) -> AsyncGenerator[EngineOutput, None]:
        self._check(request)
        grammar = await asyncio.to_thread(self._vocabulary.grammar, request.constraint) if request.constraint else None
        request = replace(request, sampling=request.sampling.with_defaults(self.sampling_defaults))
        request_id = str(next(self._request_ids))
        batched = self._hooks.requests[request_id] = BatchedRequest(Sampler(request, self.card.eos_token_ids, grammar))
        results: asyncio.Queue[Any] = asyncio.Queue()
        self._manager.register_result_handler(request_id, results.put_nowait)
        try:
            accepted = self._manager.add_request(
                list(request.token_ids),
                request_id,
                max_new_tokens=request.stopping.max_tokens,
                streaming=True,
                eos_token_id=batched.sampler.stop_token_ids,
            )
            if accepted is None:
                raise EngineDiedError(_STOPPED)
            while True:
                result = await results.get()
                if result.error:
                    # This returns why it cannot.
                    if self._manager.background_thread_status.can_accept_new_requests():
                        raise EngineDiedError(f"{_STOPPED} ({result.error})")
                    raise RuntimeError(result.error)
                while batched.outputs:
                    if isinstance(output := batched.outputs.popleft(), Exception):
                        raise output
                    yield dataclasses.replace(output, cached_tokens=batched.cached_tokens or 0)
                    if output.finish_reason:
                        return
                if result.is_finished():
                    return
        finally:
            del self._hooks.requests[request_id]
            self._manager.cancel_request(request_id)
            # The library keeps the handler of a cancelled request for ever.
            self._manager.output_router.result_handlers.pop(request_id, None)

    def _check(self, request: TokenRequest) -> None:
        sampling, size = request.sampling, self._vocabulary_size
        refuse_unsupported("transformers", [("cache_salt", request.cache_salt)])
        refuse_banned_text("transformers", sampling)
        if max(request.token_ids) >= size:
            raise RequestError(f"the prompt has a token beyond the model's {size} embeddings")
        for name, token_ids in ("logit_bias", sampling.logit_bias), ("allowed_token_ids", sampling.allowed_token_ids):
            if unknown := [each for each in token_ids or () if not 0 <= each < size]:
                raise RequestError(f"{name} has the token {unknown[0]}: use ids from 0 to {size - 1}", param=name)
        for scoring in filter(None, (request.logprobs, request.prompt_logprobs)):
            # As in vLLM, -1 sets no limit.
            if 0 <= self._max_logprobs < scoring.top_tokens:
                remedy = f"ask for at most {self._max_logprobs}, or raise the worker's --max-logprobs"
                raise RequestError(f"{scoring.param} is {scoring.top_tokens}: {remedy}", param=scoring.param)

    async def run(self, publish: Publish) -> None:
        while self._manager.is_running():
            # A step that was under way when its request was cancelled lands here, where nobody else collects it.
            while self._manager.get_result(timeout=0):
                pass
            await asyncio.sleep(0.5)
        raise EngineDiedError(_STOPPED)

    def close(self) -> None:
        self._manager.stop(hard_stop=True, timeout=5)
