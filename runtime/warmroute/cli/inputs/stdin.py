"""`in=stdin`: all of standard input is one question."""

import sys

from warmroute.cli.inputs.printing import print_answer
from warmroute.cli.terminal import say
from warmroute.frontend.local_client import LocalClient
from warmroute.protocol.errors import SetupError
from warmroute.text.lines import decode_text


class StdinJob:
    def __init__(self) -> None:
        if sys.stdin and sys.stdin.isatty():
            say("Type the question, and then Ctrl-D on a line of its own")
        self._question = decode_text(sys.stdin.buffer.read() if sys.stdin else b"").rstrip("\r\n")
        if not self._question.strip():
            raise SetupError("standard input is empty: pipe a question in, or add in=http to serve the API")

    async def run(self, client: LocalClient) -> None:
        await print_answer(client, [{"role": "user", "content": self._question}], [])

    def take_interrupt(self) -> bool:
        return False
