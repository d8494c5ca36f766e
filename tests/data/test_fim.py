import random
import re
from collections import Counter

import pytest
from corpora import (
    corpus_of,
    documents,
    encoded,
    epoch,
    prose,
    stream_of,
    targets,
    tokenizer,
    write_jsonl,
    write_token_format,
)

from framework.config import Config
from framework.model.tokenizer import complete_tokenizer

PSM = re.compile(r"<fim_prefix>(.*)<fim_suffix>(.*)<fim_middle>(.*)</s>", re.DOTALL)


def infilling(kind="bytes"):
    return complete_tokenizer(tokenizer(kind), Config(data={"fim": {}}))


def rows_of(batch, tok):
    """The text of each row. Joining the tokens' own text shows any space that a tokenizer has put in."""
    rows = [[int(ids[0]), *labels] for ids, labels in zip(batch.input_ids, targets(batch), strict=True)]
    if "<s>" in tok.get_vocab():
        return ["".join(tok.convert_ids_to_tokens(ids)).replace("▁", " ") for ids in rows]
    return [tok.decode(ids) for ids in rows]


@pytest.mark.parametrize("kind", ["bytes", "llama"])
@pytest.mark.parametrize("seed", range(4))
def test_prefix_middle_and_suffix_make_up_the_source_text(tmp_path, kind, seed):
    texts, tok = documents(50, seed), infilling(kind)
    path = write_jsonl(tmp_path / "a.jsonl", texts)
    corpus = corpus_of(tmp_path, path, tok=tok, seed=seed, seq_len=400, packing=False, fim={"rate": 1})
    rebuilt = []
    for row in rows_of(epoch(corpus), tok):
        # In SPM the first group is empty, and the last holds the prefix and the middle.
        prefix, suffix, middle = PSM.fullmatch(row.removeprefix("<s>")).groups()
        rebuilt.append(prefix + middle + suffix)
    opening = " " if kind == "llama" else ""  # Its tokenizer puts one space before a document, and none before a part.
    assert sorted(rebuilt) == sorted(opening + text for text in texts)


@pytest.mark.parametrize("kind", ["jsonl", "lance-tokens"])
@pytest.mark.parametrize("seed", range(4))
def test_a_trimmed_window_keeps_the_end_of_each_middle_and_breaks_no_character(tmp_path, kind, seed):
    texts, tok = documents(40, seed, 60), infilling()
    source = (
        write_jsonl(tmp_path / "a.jsonl", texts)
        if kind == "jsonl"
        else write_token_format(kind, tmp_path, encoded(texts))
    )
    corpus = corpus_of(
        tmp_path, source, tok=tok, seed=seed, seq_len=random.Random(seed).randint(24, 90), fim={"rate": 1}
    )
    rearranged = 0
    for row in rows_of(epoch(corpus), tok):
        for piece in re.findall(r"<fim_prefix>.*?(?:</s>|\Z)", row, re.DOTALL):
            prefix, suffix, middle = PSM.fullmatch(piece).groups()
            whole = (prefix + middle + suffix).strip("\ufffd")  # The window's own edges may cut a character.
            assert any(whole in text for text in texts)
            rearranged += 1
    assert rearranged >= 0.9 * len(corpus.training["source0"])


def test_the_rates_hold_and_the_cuts_are_uniform_over_characters(tmp_path):
    text, tok = prose(0, 20), infilling()
    path = write_jsonl(tmp_path / "a.jsonl", [text])
    corpus = corpus_of(tmp_path, path, tok=tok, seq_len=200, packing=False, fim={"rate": 0.9, "spm_rate": 0.25})
    rows = rows_of(stream_of(corpus).batch(0, 2000), tok)
    kinds = Counter(
        "plain" if row == f"{text}</s>" else "spm" if "prefix><fim_suffix>" in row else "psm" for row in rows
    )
    assert kinds["plain"] / 2000 == pytest.approx(0.1, abs=0.025)
    assert kinds["spm"] / 2000 == pytest.approx(0.9 * 0.25, abs=0.04)
    suffixes = [len(match[2]) for match in map(PSM.fullmatch, rows) if match]
    assert sum(suffixes) / len(suffixes) == pytest.approx(len(text) / 3, rel=0.06)
    assert len(set(suffixes)) > 0.85 * len(text)


def test_infilling_is_a_function_of_the_sample_and_pads_with_its_own_token(tmp_path):
    tok, path = infilling(), write_jsonl(tmp_path / "a.jsonl", documents(5))
    one, other = (stream_of(corpus_of(tmp_path, path, tok=tok, seq_len=300, packing=False, fim={})) for _ in range(2))
    assert targets(one.batch(0, 40))[25:] == targets(other.batch(25, 40))
    assert set(one.batch(0, 5).input_ids[:, -1]) == {tok.convert_tokens_to_ids("<fim_pad>")}


def test_validation_is_plain_text_or_only_the_middles(tmp_path):
    tok, texts = infilling(), documents(20)
    held = {"sources": [{"path": str(write_jsonl(tmp_path / "held.jsonl", texts))}]}
    settings = {"tok": tok, "seq_len": 300, "packing": False, "validation": held}
    path = write_jsonl(tmp_path / "a.jsonl", documents(20, seed=1))
    plain = corpus_of(tmp_path, path, fim={"rate": 1}, **settings).validation["validation0"].batch(0, 20)
    assert sorted(rows_of(plain, tok)) == sorted(f"{text}</s>" for text in texts)
    fim = {"spm_rate": 0, "evaluate": "middles"}
    batch = corpus_of(tmp_path, path, fim=fim, **settings).validation["validation0"].batch(0, 20)
    for ids, learnt in zip(batch.input_ids, targets(batch), strict=True):
        assert tok.decode(learnt) == tok.decode(ids).partition("<fim_middle>")[2].replace("<fim_pad>", "") + "</s>"
