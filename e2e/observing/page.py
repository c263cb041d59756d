"""docs/observing.md, whose commands the tests run."""

import re
import shlex

from e2e.harness.host import ROOT

PAGE = (ROOT / "docs/observing.md").read_text()


def commands(start, replacements=None):
    """The arguments of each command that starts so, with the test's own words in place of the page's."""
    lines = [line for block in re.findall(r"```sh\n(.*?)```", PAGE, re.S) for line in block.splitlines()]
    found = [shlex.split(line)[1:] for line in lines if line.startswith(start)]
    assert found, f"the page has no command that starts with {start!r}"
    return [[(replacements or {}).get(word, word) for word in words] for words in found]
