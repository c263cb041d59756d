"""Run as `tiny_layouts.py MODEL_FOLDER FOLDER`: makes small models with random weights, one for each layout of the KV
cache that today's models have. They take their tokenizer and template from the first folder."""

import shutil
import sys
from pathlib import Path

import torch
import transformers

SIZES = {
    "vocab_size": 49_152,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
SLIDING = {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"]}
LAYOUTS = {
    # A sliding window beside full attention, as gpt-oss has too.
    "gemma3": lambda: transformers.Gemma3TextConfig(**SIZES, **SLIDING),
    # The same, but the two have heads of different sizes, and so blocks of different sizes.
    "gemma4": lambda: transformers.Gemma4TextConfig(
        **SIZES, **SLIDING, global_head_dim=128, vocab_size_per_layer_input=49_152, hidden_size_per_layer_input=16
    ),
    # Mamba beside full attention. vLLM treats the linear attention of Qwen3-Next and Qwen3.5 alike.
    "mamba_hybrid": lambda: transformers.GraniteMoeHybridConfig(
        **SIZES,
        layer_types=["mamba", "attention"],
        mamba_n_heads=4,
        mamba_d_state=64,
        num_local_experts=0,
        shared_intermediate_size=64,
        position_embedding_type="rope",
    ),
    "only_sliding": lambda: transformers.MistralConfig(**SIZES, sliding_window=128),
    "gpt_oss": lambda: transformers.GptOssConfig(**SIZES, **SLIDING, num_local_experts=2, num_experts_per_tok=1),
}

if __name__ == "__main__":
    torch.manual_seed(0)
    for name, config in LAYOUTS.items():
        transformers.AutoModelForCausalLM.from_config(config()).save_pretrained(folder := Path(sys.argv[2], name))
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(Path(sys.argv[1], file), folder / file)
        for path in folder.iterdir():
            # A pod reads them as another user.
            path.chmod(0o644)
