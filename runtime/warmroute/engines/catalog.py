"""Engines by name. Each is imported only when chosen, since two of them take seconds."""

import gc
import re
import threading
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from msgspec import structs

from warmroute.engines.chat_flags import read_chat_flags
from warmroute.engines.engine import Engine, EngineSettings
from warmroute.engines.flags import EngineFlags, with_config_file
from warmroute.engines.machine import ENGINES, LIBRARIES, best_engine, is_engine_installed, is_installed
from warmroute.engines.model_files import fetch_model
from warmroute.engines.parser_choice import Parsers, choose_parsers
from warmroute.engines.pooling import pooling_task, read_task_flags, refuse_role
from warmroute.engines.start_timer import START
from warmroute.engines.tagged_answers import TaggedChats, is_tagged
from warmroute.engines.vllm.environment import prepare_environment
from warmroute.protocol.errors import SetupError, first_line
from warmroute.protocol.pooling import PoolingTask
from warmroute.spec.engine_flags import served_names
from warmroute.spec.models import BUILT_IN_MODEL
from warmroute.text.tokenizer import Tokenizer

# These run with no model at all.
_MODEL_FREE = ("sim", "echo_full", "echo_core", "pystr", "http")


def kind_of(engine: str) -> str:
    """Returns the engine's name without its file or its address."""
    kind = engine.partition(":")[0]
    return "http" if kind == "https" else kind


def resolve_engine(engine: str, model: str | None) -> str:
    """Settles `auto`, and checks all that can be checked before a slow load."""
    if engine == "auto":
        engine = best_engine()
    if re.match(r"\w+://[^/]*@", engine):
        raise SetupError("out= has a password in it, which others could read: use WARMROUTE_SERVER_API_KEY")
    kind, _, place = engine.partition(":")
    if kind in ("pystr", "pytok"):
        if not Path(place).expanduser().is_file():
            raise SetupError(f"the engine file {place!r} does not exist: give the path of a Python file after {kind}:")
    elif engine not in ENGINES and not engine.startswith(("http://", "https://")):
        raise SetupError(f"there is no engine {engine!r}: use one of auto, {', '.join(ENGINES)}")
    if not is_engine_installed(engine):
        raise SetupError(
            f"the {engine} engine needs {' and '.join(LIBRARIES[engine])}, which is not installed: "
            f"run pip install '.[{engine}]' in a checkout, or use the sim engine"
        )
    if model is None and kind_of(engine) not in _MODEL_FREE:
        raise SetupError(f"the {kind} engine needs a model: add --model with a hub id or a folder")
    return engine


def prefetch_model(engine: str, model: str, args: Sequence[str]) -> None:
    """Checks the model's name and downloads it once, with progress shown, before several workers all try."""
    # vLLM has other sources too, such as s3://, and knows best which of a model's weights it wants.
    is_built_in = engine in ("sim", "echo_core") and model == BUILT_IN_MODEL
    if is_built_in or kind_of(engine) in ("pystr", "echo_full") or (engine == "vllm" and ":" in model):
        return
    args = args if kind_of(engine) == "pytok" else with_config_file(args, model)
    fetch_model(model, EngineFlags(engine).read(args, is_complete=False).revision, weights=engine == "transformers")


def load_engine(engine: str, settings: EngineSettings) -> Engine:
    """Loads an engine whose name has been through `resolve_engine`."""
    if engine == "vllm":
        return _load_vllm(settings)
    if kind_of(engine) == "http":
        # A server's template must be known to it before it compares its own.
        return _load_other(engine, settings)
    # An engine file can have a --config of its own.
    if kind_of(engine) not in ("pystr", "pytok"):
        settings = replace(settings, args=with_config_file(settings.args, settings.model))
    if task := find_pooling_task(engine, settings):
        refuse_role(settings.role)
        loaded = _load_pooling(engine, settings, task)
    elif kind_of(engine) in ("echo_full", "pystr"):
        loaded = _load_other(engine, settings)
    else:
        loaded = _load_with_chat_flags(engine, settings)
    loaded.aliases = tuple(served_names(settings.args))
    return loaded


def find_pooling_task(engine: str, settings: EngineSettings) -> PoolingTask | None:
    """For the engines that do not tell by themselves what a model is for."""
    if engine not in ("transformers", "sim"):
        return None
    is_built_in = engine == "sim" and settings.model in (None, BUILT_IN_MODEL)
    revision = EngineFlags(engine).read(settings.args, is_complete=False).revision
    folder = None if is_built_in else fetch_model(settings.model or "", revision, weights=False)
    return pooling_task(read_task_flags(engine, settings.args), folder)


def _load_pooling(engine: str, settings: EngineSettings, task: PoolingTask) -> Engine:
    if engine == "sim":
        from warmroute.engines.sim.pooling import SimPoolingEngine

        START.reach("load")
        return SimPoolingEngine(settings, task)
    if not is_installed("sentence_transformers"):
        raise SetupError(
            "without vLLM, a model that embeds or reranks needs sentence-transformers, which is not installed: "
            "run pip install '.[transformers]' in a checkout"
        )
    from warmroute.engines.sentence_transformers import SentenceTransformersEngine

    assert settings.model is not None
    return SentenceTransformersEngine(settings.model, settings, task)


def run_member(engine: str, settings: EngineSettings) -> None:
    """Runs what a worker's further nodes have of its engine, until that ends. The sim engine has nothing there."""
    if engine == "sim":
        threading.Event().wait()
    assert settings.node is not None
    prepare_environment(settings.node.own_host)
    from warmroute.engines.vllm.member import run_vllm_member

    run_vllm_member(settings.model or "", settings)


def _load_vllm(settings: EngineSettings) -> Engine:
    prepare_environment(*([settings.node.own_host] if settings.node else []))
    # The import makes millions of objects that stay, and looking for garbage among them takes an eighth of its time.
    gc.disable()
    try:
        from warmroute.engines.vllm.engine import VllmEngine
    except ImportError as error:
        raise SetupError(
            f"vLLM {version('vllm')} lacks something that warmroute uses ({first_line(error)}): "
            "install the release that this warmroute was tested with"
        ) from error
    finally:
        gc.enable()
    assert settings.model is not None
    return VllmEngine(settings.model, settings)


def _load_with_chat_flags(engine: str, settings: EngineSettings) -> Engine:
    flags, own_args = read_chat_flags(engine, settings.args)
    if flags.has_parser:
        prepare_environment()
    # An engine file gets every argument.
    loaded = _load_other(engine, settings if engine.startswith("pytok:") else replace(settings, args=own_args))
    card = flags.apply(loaded.card)
    if flags.wants_choice:
        parsers = choose_parsers("", card.tool_template or card.chat_template or "")
        flags = flags.with_choice(parsers if is_tagged(parsers) or is_installed("vllm") else Parsers())
    loaded.card = flags.apply(card)
    if flags.are_parsers_chosen and is_tagged(parsers):
        loaded.chats = TaggedChats(Tokenizer(card.tokenizer_json))
    elif flags.has_parser:
        prepare_environment()
        from warmroute.engines.vllm.chats import VllmChats

        loaded.chats = VllmChats.for_card(loaded.card, flags)
    if engine in ("transformers", "sim"):
        from warmroute.engines.constrained_chats import ConstrainedChats

        loaded.card = structs.replace(loaded.card, can_force_calls=True)
        loaded.chats = ConstrainedChats(loaded.chats)
    for rank in loaded.other_ranks:
        rank.card, rank.chats = loaded.card, loaded.chats
    return loaded


def _load_other(engine: str, settings: EngineSettings) -> Engine:
    # That engine is slow to import, and says itself when it loads.
    if engine != "transformers":
        START.reach("load")
    if engine == "sim":
        from warmroute.engines.sim.engine import SimEngine

        return SimEngine(settings)
    if engine.startswith("echo_"):
        from warmroute.engines.echo import EchoCoreEngine, EchoFullEngine

        return EchoFullEngine(settings) if engine == "echo_full" else EchoCoreEngine(settings)
    if kind_of(engine) == "http":
        from warmroute.engines.server.engine import ServerEngine

        return ServerEngine(engine, settings)
    path = Path(engine.partition(":")[2]).expanduser()
    if kind_of(engine) == "pystr":
        from warmroute.engines.engine_file import PystrEngine

        return PystrEngine(path, settings)
    assert settings.model is not None
    if engine == "transformers":
        from warmroute.engines.transformers import TransformersEngine

        return TransformersEngine(settings.model, settings)
    from warmroute.engines.pytok import PytokEngine

    return PytokEngine(path, settings.model, settings)
