"""Our errors as gRPC statuses, in TGIS's words."""

from grpc import StatusCode

from warmroute.protocol.errors import Fault, RequestError

STATUSES = {
    Fault.BAD_REQUEST: StatusCode.INVALID_ARGUMENT,
    Fault.UNAUTHENTICATED: StatusCode.UNAUTHENTICATED,
    Fault.FORBIDDEN: StatusCode.PERMISSION_DENIED,
    Fault.UNKNOWN_MODEL: StatusCode.NOT_FOUND,
    Fault.TOO_SLOW: StatusCode.DEADLINE_EXCEEDED,
    Fault.TOO_LARGE: StatusCode.RESOURCE_EXHAUSTED,
    Fault.QUEUE_FULL: StatusCode.RESOURCE_EXHAUSTED,
    Fault.ENGINE: StatusCode.INTERNAL,
    Fault.INTERNAL: StatusCode.INTERNAL,
    Fault.UNAVAILABLE: StatusCode.UNAVAILABLE,
}
# The code that both APIs share, and the engines, use OpenAI's names.
_FIELD_NAMES = {
    "model": "model_id",
    "min_tokens": "min_new_tokens",
    "max_tokens": "max_new_tokens",
    "logprobs": "token_logprobs",
}
# A client drops trailers of over 8 KiB, and a byte can take three there.
_MAX_DETAILS_BYTES = 2000


def details(error: RequestError) -> str:
    """A status has no place for the parameter, so its text always names it."""
    text, name = str(error), error.param
    if name in _FIELD_NAMES:
        text, name = text.replace(name, _FIELD_NAMES[name], 1), _FIELD_NAMES[name]
    if name and name not in text:
        text = f"{name}: {text}"
    return text.encode(errors="replace")[:_MAX_DETAILS_BYTES].decode(errors="ignore")
