"""Finds a model's files, in a folder or on the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

from warmroute.engines.downloads import timing_downloads
from warmroute.engines.fingerprint import fingerprint
from warmroute.protocol.errors import ModelUnavailableError, SetupError, first_line

_DESCRIPTION_FILES = ["*config*.json", "modules.json", "tokenizer.json", "special_tokens_map.json", "chat_template.*"]
_WEIGHT_FILES = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja", "*.py"]


def fetch_model(model: str, revision: str | None, *, weights: bool) -> Path:
    """Returns the folder that holds the model. For a hub model its name is the commit."""
    if not weights:
        return fetch_files(model, revision, _DESCRIPTION_FILES)
    with timing_downloads(model, hub_cache()):
        return fetch_files(model, revision, _WEIGHT_FILES)


def hub_cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def fetch_files(model: str, revision: str | None, patterns: list[str]) -> Path:
    if Path(model).is_dir():
        check_links(Path(model))
        return Path(model)
    if model.startswith(("/", ".", "~")):
        raise ModelUnavailableError(
            f"the model folder {model} does not exist: give a folder, or a hub id such as Qwen/Qwen3-8B"
        )
    # A frontend loads this module too, and has no use for the megabytes that these take.
    import huggingface_hub
    from huggingface_hub import errors

    try:
        folder = huggingface_hub.snapshot_download(
            model,
            revision=revision,
            allow_patterns=patterns,
            # Of the subfolders, only the modules of sentence-transformers are wanted, such as 1_Pooling.
            ignore_patterns=["[!0-9]*/*"],
        )
    except errors.HFValidationError:
        raise ModelUnavailableError(
            f"the model {model!r} is neither a folder nor a hub id such as Qwen/Qwen3-8B"
        ) from None
    except errors.GatedRepoError:
        raise ModelUnavailableError(
            f"the model {model} is gated: accept its terms on the hub, and set HF_TOKEN"
        ) from None
    except errors.RevisionNotFoundError:
        raise ModelUnavailableError(f"the model {model} has no revision {revision!r}: check --revision") from None
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if response is not None and response.status_code in (401, 403, 404):
            raise ModelUnavailableError(
                f"the model {model} is not a folder, and the hub does not offer it (HTTP {response.status_code}): "
                "check the spelling, or set HF_TOKEN if it is private"
            ) from None
        raise ModelUnavailableError(
            f"the model {model} is not in the cache, and the hub cannot be reached "
            f"({first_line(error.__cause__ or error)}): check the network, or give a folder"
        ) from None
    except Exception as error:
        # The hub client lets the errors of its HTTP library and of the disk through.
        raise SetupError(f"cannot download {model} ({first_line(error)}): check the network and the disk") from None
    return Path(folder)


def check_links(folder: Path) -> None:
    """A snapshot in the hub's cache is a folder of links, which break when it is copied or mounted alone."""
    try:
        broken = sorted(path for path in folder.iterdir() if path.is_symlink() and not path.exists())
    except OSError as error:
        raise SetupError(f"cannot read the model folder ({first_line(error)}): check its permissions") from None
    # No engine reads a README or a licence.
    if needed := [path for path in broken if path.suffix not in ("", ".md")]:
        others = f", and so are {len(needed) - 1} more of its files" if needed[1:] else ""
        raise SetupError(
            f"{needed[0]} is a broken link to {needed[0].readlink()}{others}: copy the model with `cp -rL`, "
            "or download it with `hf download --local-dir`"
        )


def model_source(model: str, folder: Path) -> str:
    """Names the weights: a hub model by its id and commit, and local files by their contents, wherever they lie."""
    return f"files@{fingerprint(Path(model))}" if Path(model).exists() else f"{model}@{folder.name}"


def read_text(path: Path) -> str | None:
    """Returns none for a file that the model does not have."""
    try:
        return path.read_text("utf-8-sig")
    except FileNotFoundError:
        return None
    except (OSError, UnicodeDecodeError) as error:
        raise SetupError(f"cannot read {path} ({first_line(error)}): check its permissions and encoding") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(read_text(path) or "{}"))
    except (ValueError, TypeError) as error:
        raise SetupError(f"{path} is not a JSON object ({first_line(error)}): correct it or fetch it again") from None
