"""An engine's failure on one request. Its text can quote a prompt or a password, so few may read all of it."""

from warmroute.protocol.errors import Fault, RequestError


class EngineError(RequestError):
    """A failure whose description has two parts, of which the log gets only the first.

    The `summary` is in our own words. The `quote` is what the engine said. Only a local input, such as `in=text`, is
    shown both. A client on the network gets neither.
    """

    def __init__(self, summary: str, quote: str = "") -> None:
        super().__init__(f"{summary} ({quote})" if quote else summary, fault=Fault.ENGINE)
        self.summary = summary
