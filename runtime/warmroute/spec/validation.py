"""Checks a spec as the API server does, and says what is wrong in the user's terms."""

import difflib
import re
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic.alias_generators import to_camel

from warmroute.spec.models import EnvVar, FrontendSpec, RouterSpec, Spec, WorkerSpec


class SpecError(Exception):
    """The message is one line that names the field and what to change."""


def parse_spec(fields: object) -> Spec:
    try:
        return Spec.model_validate(_cleaned(fields))
    except ValidationError as error:
        raise SpecError("; ".join(_explain(problem) for problem in error.errors())) from None


def _cleaned(value: object) -> object:
    """The API server drops a field that is null, as a key with nothing after it is."""
    if isinstance(value, str) and re.search("[\0\ud800-\udfff]", value):
        raise SpecError(f"spec has {value!r}, which no process can be given: remove the NUL or the broken character")
    if isinstance(value, dict):
        return {key: _cleaned(item) for key, item in value.items() if item is not None}
    return [_cleaned(item) for item in value] if isinstance(value, list) else value


def _explain(problem: Any) -> str:
    path = "spec" + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"])
    match problem["type"]:
        case "missing":
            return f"{path} is missing: add it"
        case "extra_forbidden":
            return f"{path} is not a field: {_suggest(problem['loc'])}"
        case "string_pattern_mismatch":
            remedy = (
                "use auto, vllm, transformers, sim or pytok:FILE"
                if path == "spec.engine"
                else "give a name without '='"
            )
            return f"{path} is {problem['input']!r}: {remedy}"
        case "model_type":
            return f"{path} is {problem['input']!r}: it should be a mapping of fields"
    return f"{path} is {problem['input']!r}: {problem['msg'].replace('Input', 'it', 1)}"


def _suggest(location: tuple[str | int, ...]) -> str:
    owners: dict[object, type[BaseModel]] = {
        "worker": WorkerSpec,
        "frontend": FrontendSpec,
        "router": RouterSpec,
        "env": EnvVar,
    }
    owner = next((owners[part] for part in reversed(location[:-1]) if part in owners), Spec)
    names = [to_camel(name) for name in owner.model_fields]
    close = difflib.get_close_matches(str(location[-1]), names, n=1)
    return f"did you mean {close[0]}?" if close else f"the fields here are {', '.join(names)}"
