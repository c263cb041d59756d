"""A user's engine in one Python file, which takes a chat request and yields its chunks."""

from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Any

from warmroute.engines.chat_engine import ChatEngine
from warmroute.engines.chunks import Chunk
from warmroute.engines.engine import EngineSettings
from warmroute.engines.engine_file import EngineFile, read_flags


class PystrEngine(ChatEngine):
    def __init__(self, path: Path, settings: EngineSettings) -> None:
        flags = read_flags("pystr", settings)
        super().__init__("pystr", settings.name, flags.max_model_len)
        self._file = EngineFile(path, settings, flags.tensor_parallel_size)
        self.info = self._file.info(has_kv_events=False)

    def answer(self, request: dict[str, Any]) -> AsyncGenerator[Chunk, None]:
        return self._file.generate(request, Chunk)
