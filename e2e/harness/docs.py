"""The commands that the docs give, so that tests run those very words."""

import re

from e2e.harness.host import ROOT


def shell_lines(page):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
    return [line for block in blocks for line in block.replace("\\\n", "").splitlines()]


def documented(page, words):
    """The lines of the page's shell blocks that have these words."""
    commands = [line for line in shell_lines(page) if words in line]
    assert commands, f"{page} has no command with {words!r}"
    return commands
