"""Run as `tiny_models.py MODEL_FOLDER FOLDER`: makes two models with random weights, which only vLLM can prompt."""

import shutil
import sys
from pathlib import Path

import mistral_common
import torch
import transformers

SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
# With the usual, small weights, an answer hardly depends on its prompt.
TEXT = SIZES | {"num_key_value_heads": 1, "max_position_embeddings": 2048, "initializer_range": 0.5}
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}\n{% endfor %}assistant:"
)


def make_seeing(tokenizer_folder, folder):
    """An Idefics3, since vLLM loads that without torchvision. An image takes 64 tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)
    tokenizer.add_tokens(["<global-img>", *(f"<row_{n // 6 + 1}_col_{n % 6 + 1}>" for n in range(36))], True)
    tokenizer.chat_template = None
    size = {"longest_edge": 128}
    images = transformers.Idefics3ImageProcessorPil(size=size, max_image_size=size, do_image_splitting=False)
    transformers.Idefics3Processor(images, tokenizer, image_seq_len=64, chat_template=TEMPLATE).save_pretrained(folder)
    config = transformers.Idefics3Config(
        vision_config=SIZES | {"image_size": 128, "patch_size": 8},
        text_config=TEXT | {"model_type": "llama", "vocab_size": len(tokenizer), "pad_token_id": 2},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        scale_factor=2,
        pad_token_id=2,
    )
    transformers.Idefics3ForConditionalGeneration(config).save_pretrained(folder)


def make_mistral(folder):
    transformers.MistralForCausalLM(transformers.MistralConfig(**TEXT, vocab_size=131_072)).save_pretrained(folder)
    shutil.copy(Path(mistral_common.__file__).parent / "data/tekken_240911.json", folder / "tekken.json")


if __name__ == "__main__":
    torch.manual_seed(0)
    make_seeing(sys.argv[1], Path(sys.argv[2], "seeing"))
    make_mistral(Path(sys.argv[2], "mistral"))
