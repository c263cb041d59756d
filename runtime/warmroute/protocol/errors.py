"""The two ways to fail on purpose: a process that cannot start, and a request that cannot be served."""

from enum import StrEnum
from typing import ClassVar

import msgspec

# All that msgspec raises for malformed data. Text that is not UTF-8 and deep nesting are no DecodeError.
DECODE_ERRORS = (msgspec.DecodeError, UnicodeError, RecursionError)


class SetupError(Exception):
    """A process cannot start, and the user can fix that. The message is one line with the cause and the remedy."""

    # For the status of the pod's resource, where the operator should say more than that the process has crashed.
    reason: ClassVar[str] = ""


class ModelUnavailableError(SetupError):
    """The model's files cannot be found or read."""

    reason = "ModelUnavailable"


class KeysUnreadableError(SetupError):
    """The file of API keys cannot be read."""

    reason = "KeysUnreadable"


class VolumeUnwritableError(SetupError):
    """A worker may not write to its cache volume."""

    reason = "VolumeUnwritable"


class ErrorCode(StrEnum):
    """The closed set of reasons for which a request fails. The values are the `code` that clients see."""

    BAD_REQUEST = "invalid_request"
    UNAUTHENTICATED = "invalid_api_key"
    FORBIDDEN = "forbidden"
    UNKNOWN_MODEL = "model_not_found"
    TOO_SLOW = "request_timeout"
    TOO_LARGE = "request_too_large"
    QUEUE_FULL = "queue_full"
    RATE_LIMITED = "rate_limit_exceeded"
    UNAVAILABLE = "unavailable"
    ENGINE = "engine_error"
    INTERNAL = "internal_error"


# Metrics use these for gRPC too.
HTTP_STATUSES = {
    ErrorCode.BAD_REQUEST: 400,
    ErrorCode.UNAUTHENTICATED: 401,
    ErrorCode.FORBIDDEN: 403,
    ErrorCode.UNKNOWN_MODEL: 404,
    ErrorCode.TOO_SLOW: 408,
    ErrorCode.TOO_LARGE: 413,
    ErrorCode.QUEUE_FULL: 429,
    ErrorCode.RATE_LIMITED: 429,
    ErrorCode.ENGINE: 500,
    ErrorCode.INTERNAL: 500,
    ErrorCode.UNAVAILABLE: 503,
}
# nginx's status for a request whose client left before its end.
CLIENT_LEFT = 499


class RequestError(Exception):
    """A request cannot be served. Its client gets the message."""

    def __init__(
        self,
        message: str,
        *,
        code: ErrorCode = ErrorCode.BAD_REQUEST,
        param: str | None = None,
        retry_after_s: float | None = None,
        is_final: bool = False,
    ) -> None:
        """`retry_after_s` estimates when there will be room. `is_final` asks the client not to send it again."""
        super().__init__(message)
        self.code = code
        self.param = param
        self.retry_after_s = retry_after_s
        self.is_final = is_final


def is_prompt_too_long(error: RequestError) -> bool:
    """Goes by the fixed wording, which is all that is left of an error that a worker has raised."""
    return error.code is ErrorCode.BAD_REQUEST and str(error).startswith("prompt is too long")


def prompt_too_long(
    prompt_tokens: int, context_tokens: int, *, param: str | None, is_exact: bool = True
) -> RequestError:
    """Builds the error for a prompt that does not fit.

    The wording is fixed: LiteLLM, LangChain and Claude Code look in it for OpenAI's and Anthropic's phrases.
    """
    caveat = "" if is_exact else ", by the lowest estimate"
    return RequestError(
        f"prompt is too long: {prompt_tokens} tokens > {context_tokens - 1} maximum{caveat}. "
        f"This model's maximum context length is {context_tokens} tokens, of which the answer needs one: shorten it",
        param=param,
    )


def first_line(error: BaseException | str) -> str:
    """Returns what a library's exception has to say, short enough to quote in a message of ours."""
    lines = sendable(str(error)).splitlines()
    return next((line.strip() for line in lines if line.strip()), type(error).__name__)


def sendable(text: str) -> str:
    """Escapes half of a surrogate pair, which Python's JSON parser lets through and which has no form in UTF-8."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def first_of(error: BaseException) -> BaseException:
    """Returns the first real exception inside the groups that nested task groups raise."""
    return first_of(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
