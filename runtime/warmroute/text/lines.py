"""Text files as people save them."""

import codecs


def decode_text(raw: bytes) -> str:
    """UTF-8, or UTF-16 with its mark, as PowerShell writes it. Bytes that are neither become lone surrogates."""
    if raw[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return raw[: len(raw) // 2 * 2].decode("utf-16", "surrogatepass") + "\udcff" * (len(raw) % 2)
    return raw.decode("utf-8-sig", "surrogateescape")


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """Those that are not blank. Not `splitlines`, which also splits at characters that a JSON string may hold."""
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    # Files that were joined have a mark at the start of each part.
    return [(number, line) for number, raw in enumerate(lines, 1) if (line := raw.lstrip("\ufeff").strip())]
