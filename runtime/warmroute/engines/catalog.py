"""Engines by name. Each is imported only when chosen, since two of them take seconds."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from warmroute.engines.chat_flags import read_chat_flags
from warmroute.engines.engine import Engine, EngineSettings
from warmroute.engines.flags import EngineFlags
from warmroute.engines.machine import best_engine, is_installed
from warmroute.engines.vllm.environment import prepare_environment
from warmroute.protocol.errors import SetupError
from warmroute.spec.models import BUILT_IN_MODEL

ENGINES = "auto, vllm, transformers, sim, pytok:FILE"
_LIBRARIES = {"vllm": ("vllm",), "transformers": ("torch", "transformers")}


def resolve_engine(engine: str, model: str | None) -> str:
    """Settles `auto`, and checks all that can be checked before a slow load."""
    if engine == "auto":
        engine = best_engine()
    if engine.startswith("pytok:"):
        if not Path(path := engine.removeprefix("pytok:")).is_file():
            raise SetupError(f"the engine file {path!r} does not exist: give the path of a Python file after pytok:")
    elif engine not in ("vllm", "transformers", "sim"):
        raise SetupError(f"there is no engine {engine!r}: use one of {ENGINES}")
    for library in _LIBRARIES.get(engine, ()):
        if not is_installed(library):
            raise SetupError(
                f"the {engine} engine needs {library}, which is not installed: "
                f"run pip install '.[{engine}]' in a checkout, or use the sim engine"
            )
    if model is None and engine != "sim":
        raise SetupError(f"the {engine} engine needs a model: add --model with a hub id or a folder")
    return engine


def prefetch_model(engine: str, model: str, args: Sequence[str]) -> None:
    """Checks the model's name and downloads it once, with progress shown, before several workers all try."""
    # vLLM has other sources too, such as s3://, and knows best which of a model's weights it wants.
    if (engine == "sim" and model == BUILT_IN_MODEL) or (engine == "vllm" and ":" in model):
        return
    from warmroute.engines.model_files import fetch_model

    fetch_model(model, EngineFlags(engine).read(args, is_complete=False).revision, weights=engine == "transformers")


def load_engine(engine: str, settings: EngineSettings) -> Engine:
    """`engine` comes from `resolve_engine`."""
    flags, own_args = read_chat_flags(engine, settings.args)
    if engine == "vllm" or flags.has_parser:
        prepare_environment()
    if engine == "vllm":
        from warmroute.engines.vllm.engine import VllmEngine

        assert settings.model is not None
        return VllmEngine(settings.model, replace(settings, args=own_args), flags)
    # An engine file gets every argument.
    loaded = _load_other(engine, settings if engine.startswith("pytok:") else replace(settings, args=own_args))
    loaded.card = flags.apply(loaded.card)
    if flags.has_parser:
        from warmroute.engines.vllm.chats import VllmChats

        loaded.chats = VllmChats.for_card(loaded.card, flags)
    return loaded


def _load_other(engine: str, settings: EngineSettings) -> Engine:
    if engine == "sim":
        from warmroute.engines.sim.engine import SimEngine

        return SimEngine(settings)
    assert settings.model is not None
    if engine == "transformers":
        from warmroute.engines.transformers import TransformersEngine

        return TransformersEngine(settings.model, settings)
    from warmroute.engines.pytok import PytokEngine

    return PytokEngine(Path(engine.removeprefix("pytok:")), settings.model, settings)
