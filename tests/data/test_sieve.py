"""What is held out or left out by its content: validation text, its copies, and benchmarks."""

import json
import logging
import random
import re
import shutil

import pytest
from commands import pretrain, refusal
from corpora import (
    corpus_of,
    documents,
    documents_in,
    encoded,
    prose,
    stored,
    tokenizer,
    write_jsonl,
    write_token_format,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import TINY

from framework.data import parts, readers, sieve
from framework.data.passages import PASSAGE, SHORTEST, PassageIndex, index_passages
from framework.system.errors import UserError

draw = random.Random(0)
QUESTIONS = [" ".join(draw.randbytes(3).hex() for _ in range(words)).capitalize() + "?" for words in range(6, 30, 2)]


def held_out(corpus, name="source0"):
    return documents_in(corpus.validation[name].layout.store)


def test_a_document_is_held_out_whatever_its_file_its_neighbours_and_its_outer_spaces(tmp_path):
    texts = documents(400)
    one = write_jsonl(tmp_path / "a.jsonl", texts[:300])
    other = write_jsonl(tmp_path / "b.jsonl", [f" {text}\n" for text in texts[:99:-1]])
    corpus = corpus_of(tmp_path, one, other, validation={"fraction": 0.2})
    found = [{tokenizer().decode(ids[:-1]).strip() for ids in held_out(corpus, name)} for name in corpus.training]
    assert 25 < len(found[0] & {*texts[100:300]}) < 55 and found[0] & {*texts[100:300]} == found[1] & {*texts[100:300]}


def test_the_hash_changes_only_with_the_order_and_not_with_the_blocks():
    assert sieve.content_hash(" a b\n") == sieve.content_hash(iter([" ", "a ", "", "b", "\n"])) == 9242785727729118284


def test_a_document_that_is_much_of_a_source_is_not_held_out_in_full(tmp_path):
    long = next(text for seed in range(99) if sieve.content_hash(text := prose(seed, 2000)) < 0.1 * 2**64)
    corpus = corpus_of(tmp_path, write_jsonl(tmp_path / "a.jsonl", [long, "short"]), validation={"fraction": 0.1})
    total = sum(map(len, encoded([long, "short"])))
    assert len(corpus.validation["source0"].layout.selection) == round(0.1 * total)


@pytest.mark.parametrize("keys", [{}, {"prompt": "text", "completion": "text2"}], ids=["text", "examples"])
def test_copies_of_validation_documents_are_left_out_and_counted(tmp_path, caplog, keys):
    rows = [{"text": text, "text2": "a"} for text in documents(30)]
    held = {"path": str(write_jsonl(tmp_path / "held.jsonl", rows[10:15])), **keys}
    source = {"path": write_jsonl(tmp_path / "a.jsonl", rows + rows[14:15]), **keys}
    corpus = corpus_of(tmp_path, source, seq_len=200, validation={"sources": [held]})
    assert len(stored(corpus)) == 25 and not any(ids in stored(corpus) for ids in held_out(corpus, "validation0"))
    assert "Copies of validation documents left out: 6" in caplog.text
    assert len(stored(corpus_of(tmp_path, source, seq_len=200, validation={"sources": [held]}, order=1))) == 31


def test_a_copy_of_the_training_file_does_not_pass_as_validation(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "_BLOCK", 100)
    (tmp_path / "a.txt").write_text(prose(0, 300))
    tokens = write_token_format("nanogpt", tmp_path, encoded(documents(9)))["path"]
    for path, message in (tmp_path / "a.txt", "other than those of the validation"), (tokens, "is a copy of"):
        copy = shutil.copy(path, tmp_path / f"copy.{str(path)[-3:]}")
        with pytest.raises(UserError, match=message):
            corpus_of(tmp_path, path, validation={"sources": [{"path": str(copy)}]})


def test_one_file_may_be_split_by_filters(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": text, "test": at < 5} for at, text in enumerate(documents(30))])
    train, test = ({"path": str(path), "filters": [["test", "=", value]]} for value in (False, True))
    corpus = corpus_of(tmp_path, train, validation={"sources": [test]})
    assert (len(stored(corpus)), len(held_out(corpus, "validation0"))) == (25, 5)


def test_a_run_keeps_its_text_under_other_validation_sources_even_if_its_tokens_are_lost(tmp_path, caplog):
    texts = documents(30)
    (tmp_path / "data").mkdir()
    write_jsonl(tmp_path / "data/a.jsonl", texts[:20])
    old, new = ({"sources": [{"path": str(write_jsonl(tmp_path / f"{at}.jsonl", texts[at::10]))}]} for at in (0, 1))
    first = corpus_of(tmp_path, tmp_path / "data", validation=old)
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "0.jsonl").unlink()
    write_jsonl(tmp_path / "data/b.jsonl", texts[20:])
    later = corpus_of(tmp_path, tmp_path / "data", validation=new, after=first)
    before, added = (documents_in(layout.store) for layout in later.training["source0"].layouts)
    assert (before, added) == (encoded(texts[1:10] + texts[11:20]), encoded(texts[20:21] + texts[22:]))
    assert "may hold copies of the new ones" in caplog.text


def letters(text):
    return re.sub("[^a-z0-9]", "", text.lower())


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(QUESTIONS), st.integers(0, 20), st.integers(20, 120)), max_size=8))
def test_a_passage_is_found_exactly_where_a_plain_search_finds_it(pieces):
    texts = [f"é {question[start:stop].upper().replace(' ', ' ,  ')}" for question, start, stop in pieces]
    wanted = [letters(question) for question in QUESTIONS]
    passages = {each[at : at + PASSAGE] for each in wanted for at in range(max(1, len(each) - PASSAGE + 1))}
    assert min(map(len, passages)) in range(SHORTEST, PASSAGE)
    expected = {
        at for at, text in enumerate(texts) if any(each in letters(text.replace("é", "e")) for each in passages)
    }
    assert PassageIndex(index_passages([QUESTIONS])[0]).matches(texts).keys() == expected


def test_other_scripts_and_accents_are_matched_too():
    russian, french = (
        "Сколько яблок оставила Маша, если она съела половину корзины?",
        "Où est passé l'été dernier, si Noël tombe à Pâques ?",
    )
    index = PassageIndex(index_passages([[russian], [french]])[0])
    assert index.matches([russian.upper(), russian[::-1], french.replace("é", "e\u0301")]) == {0: 0, 2: 1}


@pytest.mark.parametrize("max_tokens", ["null", "1M"])
def test_prepare_lists_each_contaminated_document_with_its_file_and_line(tmp_path, monkeypatch, max_tokens):
    monkeypatch.setattr(parts, "PART_BYTES", 3000)
    monkeypatch.setattr(readers, "_BLOCK", 100)
    texts, lines = documents(120), range(5, 120, 10)
    for line, question in zip(lines, QUESTIONS, strict=True):
        texts[line - 1] += "\n".join(question.upper().split())
    (tmp_path / "data").mkdir()
    path, book = write_jsonl(tmp_path / "data/a.jsonl", texts), tmp_path / "data/book.txt"
    book.write_text(f"{prose(0, 50)} {QUESTIONS[0]} {prose(1, 50)}")
    test = write_jsonl(tmp_path / "test.jsonl", [{"question": question} for question in QUESTIONS])
    source = f"data.sources=[{{path: {tmp_path / 'data'}, max_tokens: {max_tokens}}}]"
    listed = pretrain("prepare", TINY, source, f"data.decontaminate=[{{path: {test}, column: question}}]")
    expected = [*(f"{path}:{line}" for line in lines), f"{book}:1"]
    assert sorted(listed.splitlines()) == sorted(f"{place}: shares a passage with {test}" for place in expected)


def test_a_task_of_the_harness_gives_its_questions_and_a_touched_one_tokenizes_nothing_again(tmp_path, caplog):
    caplog.set_level(logging.INFO, "framework")
    test = write_jsonl(tmp_path / "test.jsonl", [{"question": text, "answer": "4"} for text in QUESTIONS])
    task = {"task": "sums", "dataset_path": "json", "test_split": "test", "doc_to_target": "answer"}
    task |= {"dataset_kwargs": {"data_files": {"test": str(test)}, "cache_dir": str(tmp_path)}}
    (tmp_path / "task.yaml").write_text(json.dumps(task | {"doc_to_text": "Question: {{question}}\nAnswer:"}))
    path = write_jsonl(tmp_path / "a.jsonl", [*documents(9), *QUESTIONS])
    for benchmark in str(tmp_path / "task.yaml"), *[{"path": str(test), "column": "question"}] * 2:
        caplog.clear()
        test.write_bytes(test.read_bytes())
        assert stored(corpus_of(tmp_path, path, decontaminate=[benchmark])) == encoded(documents(9))
        assert "Contaminated documents left out: 12" in caplog.text
    assert "Preparing" not in caplog.text


def test_decontamination_that_could_find_nothing_is_refused(tmp_path, corpus):
    short = write_jsonl(tmp_path / "short.jsonl", ["2 + 2"])
    cases = {
        f"{{path: {short}}}": "has no text of 32 letters",
        short: "is no task",
        "{path: none.jsonl}": "no such file",
    }
    for entry, message in cases.items():
        assert message in refusal("prepare", TINY, f"data.sources.0.path={corpus}", f"data.decontaminate=[{entry}]")
    with pytest.raises(UserError, match=r"compares text, and .* holds tokens"):
        corpus_of(tmp_path, write_token_format("nanogpt", tmp_path, [[1] * 20]), decontaminate=[{"path": str(corpus)}])
