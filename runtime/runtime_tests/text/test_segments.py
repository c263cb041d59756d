"""A chat that is tokenized in cached segments has the ids of the whole text.

The heavy tier runs this file again with both releases of tokenizers, and adds real models' from TOKENIZERS_FOLDER.
"""

import json
import os
from functools import cache
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime_tests.support.stack import CARD
from warmroute.text.tokenizer import SegmentCache, Tokenizer

BYTES = json.loads(CARD.tokenizer_json)["model"]["vocab"]
PIECES = ["<unk>", *"▁abeé́1<>[]sS/\n", "▁a", "ab", "▁ab", "▁▁", "a<", *(f"<0x{byte:02X}>" for byte in range(256))]
MERGES = [["▁", "a"], ["a", "b"], ["▁a", "b"], ["▁", "▁"], ["a", "<"]]
# Each is near to an added token, to a merge, or to what a normalizer changes.
ATOMS = [*"ab A1<>[]/s\né́中_", "  ", "<s", "s>", "<s>", "</s>", "<s><s>", "<s>a", "a<s", "[S]", "<mask>", "\x00"]


def numbered(pieces):
    return {piece: number for number, piece in enumerate(pieces)}


def byte_level(*, add_prefix_space):
    merges = [["Ġ", "a"], ["a", "b"], ["Ġ", "Ġ"], ["Ġ", "<"], [">", "Ċ"]]
    return {
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {
            "type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": False, "use_regex": True,
        },
        "model": {"type": "BPE", "vocab": numbered([*BYTES, *map("".join, merges)]), "merges": merges},
    }  # fmt: skip


def metaspace(scheme, *, split):
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}


SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
BPE = {"type": "BPE", "vocab": numbered(PIECES), "merges": MERGES, "unk_token": "<unk>", "byte_fallback": True}
FAMILIES = {
    "byte-level BPE": byte_level(add_prefix_space=False),
    "byte-level BPE with an opening space": byte_level(add_prefix_space=True),
    "SentencePiece BPE, as Llama 2": {
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, SPACES]},
        "model": BPE,
    },
    "SentencePiece BPE, as Mistral": {"pre_tokenizer": metaspace("first", split=False), "model": BPE},
    "SentencePiece unigram": {
        "normalizer": {"type": "NFKC"},
        "pre_tokenizer": metaspace("always", split=True),
        "model": {"type": "Unigram", "unk_id": 0, "vocab": [[piece, -1.0 - n / 9] for n, piece in enumerate(PIECES)]},
    },
    "WordPiece": {
        "normalizer": {
            "type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True, "lowercase": True,
            "strip_accents": None,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece", "unk_token": "<unk>", "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100, "vocab": numbered([*PIECES[:20], "##a", "##b", "##s"]),
        },
    },
}  # fmt: skip
REAL = (
    sorted(Path(os.environ["TOKENIZERS_FOLDER"]).rglob("tokenizer.json")) if "TOKENIZERS_FOLDER" in os.environ else []
)
QUIRKS = ("lstrip", "rstrip", "single_word", "normalized")
checked = settings(max_examples=150, derandomize=True, deadline=None)


def texts(*atoms):
    return st.lists(st.lists(st.sampled_from([*ATOMS, *atoms]), max_size=12).map("".join), min_size=1, max_size=12)


def build(family, quirks):
    parts, first_id = FAMILIES[family], len(FAMILIES[family]["model"]["vocab"])
    added = [
        {"id": first_id + number, "content": content, "special": True} | {quirk: quirk in has for quirk in QUIRKS}
        for number, (content, has) in enumerate(quirks.items())
    ]
    return Tokenizer(json.dumps({"version": "1.0", "added_tokens": added, **parts}))


def assert_exact(tokenizer, sample, parts):
    subject = SegmentCache(tokenizer, sample, max_bytes=5000)
    # Each text begins as the one before, and some are asked for again after they may have been evicted.
    for count in (*range(len(parts) + 1), 1, len(parts)):
        text = "".join(parts[:count])
        assert list(subject.encode(text, None)) == tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("family", FAMILIES)
@checked
@given(texts(), st.dictionaries(st.sampled_from(["</s>", "<mask>", "[S]"]), st.sets(st.sampled_from(QUIRKS))))
def test_a_text_that_is_cut_at_a_plain_token_has_the_ids_of_the_whole(family, parts, others):
    tokenizer = build(family, {"<s>": ()} | others)

    assert "<s>" in tokenizer.dividers
    assert_exact(tokenizer, "<s>", parts)


@pytest.mark.parametrize("family", FAMILIES)
@checked
@given(
    texts("<s> ", " <s>"),
    st.dictionaries(st.sampled_from(["<s>", "<s>a", "a<s", "<s><s>", "[S]"]), st.sets(st.sampled_from(QUIRKS))),
)
def test_so_has_one_whose_added_tokens_overlap_or_take_in_their_neighbours(family, parts, quirks):
    assert_exact(build(family, quirks), "<s><s>a[S]", parts)


@cache
def load(path):
    return Tokenizer(path.read_text())


if REAL:

    @pytest.mark.parametrize("path", REAL, ids=lambda path: path.parent.name)
    @checked
    @given(st.data())
    def test_so_has_one_for_a_real_model(path, data):
        tokenizer = load(path)
        added = sorted(tokenizer.added_tokens.values())[:20]
        divider = data.draw(st.sampled_from(tokenizer.dividers or added))

        assert_exact(tokenizer, divider, data.draw(texts(*added, *[divider] * 8, "Hello", " world", "ﬁ", "😀", "\t")))


class Recording(Tokenizer):
    def encode_packed(self, text):
        self.seen = [*getattr(self, "seen", ()), text]
        return super().encode_packed(text)


def tokenized_for(chats, **options):
    """What the last of the chats, each a salt and its messages, cost."""
    tokenizer = Recording(CARD.tokenizer_json)
    subject = SegmentCache(tokenizer, CARD.chat_template, **options)
    for salt, *messages in chats:
        tokenizer.seen = []
        subject.encode("".join(f"<|im_start|>{message}" for message in messages), salt)
    return [text.removeprefix("<|im_start|>") for text in tokenizer.seen if text]


def test_only_new_messages_are_tokenized():
    assert tokenized_for([(None, "a", "b", "c"), (None, "a", "b", "changed", "added")]) == ["changed", "added"]


def test_a_message_that_a_chat_repeats_is_tokenized_once():
    assert tokenized_for([(None, "again", "other", "again", "again")]) == ["again", "other"]


def test_salts_share_no_message():
    assert tokenized_for([("one", "a"), ("another", "a")]) == ["a"]


def test_the_least_recently_used_messages_make_room():
    a, b, c = (letter * 1000 for letter in "abc")

    assert tokenized_for([(None, a, b), (None, a, c), (None, a, b)], max_bytes=13_000) == [b]
