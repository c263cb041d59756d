"""Reads a process's log in either format, for whoever has to say why that process ended."""

import json
from typing import Any

# Opens the line that names the cause.
ERROR_PREFIX = "error: "


def read_json_line(line: str) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return entry if isinstance(entry, dict) and isinstance(entry.get("message"), str) else None


def message_of(line: str) -> str:
    entry = read_json_line(line)
    return str(entry["message"]) if entry else line
