"""The commands that the docs give, so that tests run those very words."""

import re

from e2e.harness.host import ROOT


def documented(page, words):
    """The lines of the page's shell blocks that have these words."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
    commands = [line for block in blocks for line in block.replace("\\\n", "").splitlines() if words in line]
    assert commands, f"{page} has no command with {words!r}"
    return commands
