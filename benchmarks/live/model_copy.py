"""The tests' model without its weights, for engines that compute nothing."""

import json
import shutil

from e2e.harness.engines import download_model


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def copy_model(folder, context_tokens):
    shutil.copytree(download_model(), folder, ignore=shutil.ignore_patterns("*.safetensors", ".*"))
    edit_json(folder / "config.json", max_position_embeddings=context_tokens)
    edit_json(folder / "tokenizer_config.json", model_max_length=context_tokens)
    return folder
