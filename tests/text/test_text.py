import gzip
import json

import numpy as np
import pytest
import torch
from samples import PROSE
from tokenizers import Tokenizer, models, normalizers

import qkov
from qkov.text.batch import token_ids
from qkov.text.vocabulary import Vocabulary


def test_text_gets_exactly_one_start_token(tiny):
    plain = tiny.tokenize("the cat", bos=False)[0].tolist()
    assert 0 not in plain
    assert tiny.tokenize("the cat").tolist() == [[0, *plain]]
    assert tiny.tokenize("<|end|>the cat").tolist() == [[0, *plain]]


@pytest.mark.parametrize("given", [torch.tensor([5, 6]), [5, 6], [[5, 6]], np.array([[5, 6]])])
def test_ids_are_used_as_given(tiny, given):
    assert tiny.tokenize(given).tolist() == [[5, 6]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ([], "empty"),
        (["the", ""], "empty"),
        (torch.zeros(1, 0, dtype=torch.long), "empty"),
        (" cat" * 40, "41 tokens.*holds 40"),
        (" cat" * 10**6, "over .* tokens"),
        (torch.tensor([1.0]), "integers"),
        (torch.ones(1, 1, 1, dtype=torch.long), "shape"),
        ([-1], "outside"),
        ([10**6], "outside"),
        (None, "Expected a string"),
        ("a\udc80", "cannot read"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_bad_text(tiny, text, message):
    with pytest.raises(qkov.InputError, match=message):
        tiny(text)


def test_tokens_read_as_their_text(tiny):
    assert tiny.tokens("the café\n<b>") == ["<|end|>", "the", " café", "\n", "<b>"]
    assert tiny.tokens("€", bos=False) == ["\\xe2", "\\x82", "\\xac"]


def test_sentencepiece_tokens_keep_their_spaces_and_bytes():
    tokenizer = Tokenizer(models.BPE({"▁the": 0, "<0x0A>": 1, "é": 2}, []))
    assert Vocabulary(4, tokenizer, 0).tokens(range(4)) == [" the", "\n", "é", "#3"]


@pytest.mark.parametrize("bos", [True, False])
def test_windows_predict_every_token_once(tiny, bos):
    [ids] = tiny.vocabulary.encode([PROSE * 70])
    batches = list(tiny.batches(PROSE * 70, bos=bos, split=True))
    assert len(batches) > 1
    assert torch.cat([batch.targets for batch in batches]).tolist() == ids[0 if bos else 1 :]


LINES = ["naïve café", "日本語\u2028too"]
RECORDS = "\n".join(json.dumps({"text": line}, ensure_ascii=False) for line in LINES)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "\n".join(LINES).encode(), ["\n".join(LINES)]),
        ("a.TXT", ("\r\n".join(LINES) + "\r\n").encode("utf-8-sig"), ["\n".join(LINES)]),
        ("a.jsonl", RECORDS.encode(), LINES),
        ("a.JSONL", (RECORDS.replace("\n", "\r\n\r\n") + "\r\n").encode("utf-8-sig"), LINES),
        ("a.jsonl.gz", gzip.compress(RECORDS.encode(), mtime=0), LINES),
    ],
    ids=range(5),
)
def test_files_as_people_save_them(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    (tmp_path / ".DS_Store").write_bytes(b"\0")
    assert list(qkov.Corpus(tmp_path / name)) == list(qkov.Corpus(tmp_path)) == expected


def test_a_long_file_is_read_in_passages_and_loses_nothing(tmp_path):
    text = (PROSE + "\n") * 10_000 + "end"
    (tmp_path / "long.txt").write_text(text, encoding="utf-8")
    passages = list(qkov.Corpus(tmp_path))
    assert len(passages) > 2
    assert "".join(passages) == text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "ok\ncafé".encode("cp1252"), "a.txt, line 2 is not UTF-8"),
        ("a.txt", "ok".encode("utf-16-le"), "line 1 is not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', r"line 2 has no text.*\['body'\]"),
        ("a.jsonl", b'{"text": "a"', "line 1 is not a JSON record"),
        ("a.txt.gz", gzip.compress(b"abc" * 99, mtime=0)[:-9], "Cannot read"),
    ],
    ids=range(5),
)
def test_bad_files(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(qkov.InputError, match=message):
        list(qkov.Corpus(tmp_path / name))


def test_a_sentencepiece_token_is_named_as_it_is_shown():
    tokenizer = Tokenizer(models.BPE({"▁": 0, "b": 1, "▁b": 2}, [("▁", "b")]))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    assert [Vocabulary(3, tokenizer, 0).single_id(token) for token in ("b", " b")] == [1, 2]
    assert token_ids(["b", " b"], Vocabulary(3, tokenizer, 0)).tolist() == [1, 2]
