"""docs/observing.md, whose commands the tests run."""

import shlex

from e2e.harness.docs import shell_lines
from e2e.harness.host import ROOT

PAGE = (ROOT / "docs/observing.md").read_text()


def commands(start, replacements=None):
    """The arguments of each command that starts so, with the test's own words in place of the page's."""
    found = [shlex.split(line)[1:] for line in shell_lines("observing.md") if line.startswith(start)]
    assert found, f"the page has no command that starts with {start!r}"
    return [[(replacements or {}).get(word, word) for word in words] for words in found]
