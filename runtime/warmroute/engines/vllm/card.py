"""The card of the model that vLLM has loaded."""

from typing import Any

import transformers
from msgspec.structs import replace
from vllm.renderers.hf import HfRenderer, resolve_chat_template

from warmroute.engines.cards import card_from_tokenizer
from warmroute.protocol.card import ModelCard
from warmroute.protocol.errors import SetupError, first_line

_SAMPLE = "It's 2048, naïve  café: 東京 🌞\nx_y"


def vllm_card(model: str, llm: Any) -> ModelCard:
    config, tokenizer = llm.model_config, llm.get_tokenizer()
    defaults = config.get_diff_sampling_param()
    card = card_from_tokenizer(
        tokenizer if hasattr(tokenizer, "backend_tokenizer") else _converted_tokenizer(tokenizer, config),
        source=f"{model}@{getattr(config.hf_config, '_commit_hash', None) or config.revision}",
        generation=config.try_get_generation_config() | {"max_new_tokens": defaults.get("max_tokens")},
        context_tokens=config.max_model_len,
    )
    # As in `vllm serve`, a length that the operator chose is a limit too. The model's own is only a default.
    is_chosen = (
        config.generation_config not in ("auto", "vllm") or "max_new_tokens" in config.override_generation_config
    )
    card = replace(
        card,
        max_output_tokens=card.default_max_tokens if is_chosen else None,
        skips_special_tokens=defaults.get("skip_special_tokens", True),
        takes_media=config.is_multimodal_model,
        # These models have Python code in place of a template.
        renders_chats=type(llm.renderer) is not HfRenderer or config.hf_config.model_type == "gpt_oss",
    )
    if card.renders_chats:
        return card
    plain = resolve_chat_template(tokenizer, None, None, model_config=config)
    with_tools = resolve_chat_template(tokenizer, None, [{}], model_config=config)
    return replace(card, chat_template=plain, tool_template=None if with_tools == plain else with_tools)


def _converted_tokenizer(original: Any, config: Any) -> Any:
    """For Mistral's models, which vLLM reads with Mistral's library: the same vocabulary, in the form that we run."""
    try:
        bos, eos = original.convert_ids_to_tokens([original.bos_token_id, original.eos_token_id])
        expected = original.encode(_SAMPLE)
        converted = transformers.TokenizersBackend.from_pretrained(
            config.tokenizer, revision=config.tokenizer_revision, bos_token=bos, eos_token=eos
        )
        converted.add_bos_token = expected[0] == original.bos_token_id
        if converted.encode(_SAMPLE) != expected:
            raise ValueError("transformers gives other tokens")
    except Exception as error:
        message = f"the frontend cannot run the tokenizer of {config.tokenizer} ({first_line(error)})"
        raise SetupError(f"{message}: use a model that has a tokenizer.json, with --tokenizer-mode hf") from error
    return converted
