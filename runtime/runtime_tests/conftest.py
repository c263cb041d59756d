import gc
import json

import pytest

from runtime_tests.support.gateways import Company
from runtime_tests.support.stack import Stack
from warmroute.engines.sim.model import built_in_card


@pytest.fixture(autouse=True, scope="module")
def short_pauses():
    """A full garbage collection over all that earlier tests have left can pause a test's servers for a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture
async def stack(settings):
    async with Stack(**settings) as running:
        yield running


@pytest.fixture
async def company(tmp_path):
    async with (company := Company(tmp_path)).cleanup:
        yield company


@pytest.fixture
def settings(request):
    """What the test's `settings` marks give."""
    return {name: value for mark in request.node.iter_markers("settings") for name, value in mark.kwargs.items()}


@pytest.fixture
def model_folder(tmp_path):
    """A model's files without weights, around the byte-level tokenizer of the sim engine."""
    card, folder = built_in_card(512), tmp_path / "tiny-model"
    folder.mkdir()
    (folder / "tokenizer.json").write_text(card.tokenizer_json)
    settings = {"chat_template": card.chat_template, **card.special_tokens}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text('{"max_position_embeddings": 512}')
    return folder
