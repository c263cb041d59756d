"""The load's gRPC calls. They have processes of their own, because the rig forks and gRPC's threads suffer from it."""

import grpc

from runtime_tests.support.tgis_client import TgisClient


def call(address, method, message, timeout_s):
    """Returns the answer for each text. Its exceptions are plain ones, which can pass between processes."""
    try:
        with TgisClient(address, timeout_s) as client:
            started = client.start(method, message)
            answers = [[each] for each in started.result()["responses"]] if method == "Generate" else [list(started)]
    except grpc.RpcError as error:
        kind = TimeoutError if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED else ConnectionError
        raise kind(f"{error.code()}: {error.details()}") from None
    return [_join(parts) for parts in answers]


def _join(parts):
    text, tokens = "".join(part["text"] for part in parts), [token for part in parts for token in part["tokens"]]
    return text, tokens, parts[0]["input_token_count"], parts[-1]["generated_token_count"], parts[-1]["stop_reason"]
