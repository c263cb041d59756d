"""The manual's pages, read as the tests need them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


def section(page, title):
    """The text under a heading, up to the next heading of any level."""
    text = (ROOT / "docs" / page).read_text()
    (found,) = re.findall(rf"^#+ {re.escape(title)}\n(.*?)(?=^#+ |\Z)", text, re.M | re.S)
    return found


def table(page, title, column):
    """The rows of the section's tables that have this column, each as a dict from the headings to its cells."""
    rows = []
    for block in re.findall(r"(?:^\|.*\n)+", section(page, title), re.M):
        headings, _, *body = ([cell.strip() for cell in line.split("|")[1:-1]] for line in block.splitlines())
        if column in headings:
            rows += [dict(zip(headings, cells, strict=True)) for cells in body]
    assert rows, f"{page} has no table with {column!r} under {title!r}"
    return rows


def literals(text):
    """What stands in code font."""
    return re.findall("`(.*?)`", text)


def rows_by_name(page, title, column):
    """A row under each of the names in its cell of this column."""
    pairs = [(name, row) for row in table(page, title, column) for name in literals(row[column])]
    assert len(dict(pairs)) == len(pairs), f"{page} has a name twice under {title!r}"
    return dict(pairs)
