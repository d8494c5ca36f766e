"""The permutation, windows, packing and what is held out."""

import random
import threading
from collections import Counter

import numpy as np
import pytest
from corpora import corpus_of, documents, encoded, epoch, flat, stream_of, targets, tokenizer, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st

from framework.data import arrays, order
from framework.data.batch import IGNORE
from framework.data.order import ORDER_VERSION
from framework.data.rows import best_fit

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)


@seeded
@given(st.integers(1, 700), st.integers(0, 2**64 - 1))
def test_a_permutation_holds_each_index_once(size, key):
    assert sorted(order.permute(index, size, key) for index in range(size)) == list(range(size))


@seeded
@given(st.integers(1, 500), st.integers(0, 2**32), st.integers(0, 10**6))
def test_an_epoch_holds_each_row_once_however_the_blocks_fall(size, seed, number):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(order, "BLOCK_ROWS", 4)
        patch.setattr(order, "GROUP_BLOCKS", 8)
        assert sorted(order.shuffled(number * size + at, size, seed) for at in range(size)) == list(range(size))


@seeded
@given(st.integers(64, 900), st.integers(8, 20), st.integers(0, 2**32), st.integers(0, 10**6))
def test_an_epoch_in_lanes_holds_each_row_once(size, depth, seed, number):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(order, "LANES", 8)
        assert sorted(order.in_lanes(number * size + at, size, seed, depth) for at in range(size)) == list(range(size))


def test_every_row_is_as_likely_to_come_first():
    counts = Counter(order.shuffled(0, 10, seed) for seed in range(5000))
    assert sum((counts[row] - 500) ** 2 / 500 for row in range(10)) < 27.9  # Chi-squared, 9 degrees, p = 0.001.


def test_a_large_source_is_read_from_all_over_but_in_few_places_at_a_time():
    rows = [order.shuffled(position, 10**8, 0) for position in range(5000)]
    assert len({row * 10 // 10**8 for row in rows}) == 10
    assert len({row // order.BLOCK_ROWS for row in rows}) <= 2 * order.GROUP_BLOCKS


def test_the_order_changes_only_with_its_version():
    rows = [order.shuffled(position, size, 7) for size in (1000, 10**9) for position in (0, 1, 10**10)]
    assert rows == [697, 430, 823, 449333786, 499570406, 215552768]
    rows = [order.in_lanes(position, size, 7, 64) for size in (10**4, 10**9) for position in (0, 1, 1024, 10**10)]
    assert (ORDER_VERSION, rows) == (2, [1914, 7539, 1915, 6653, 887510944, 57987747, 887510945, 415592132])


def test_the_seed_and_the_epoch_change_the_order_and_batch_edges_do_not(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", documents(30))
    corpus = corpus_of(tmp_path, path)
    first, second, other = (
        targets(batch) for batch in (epoch(corpus), epoch(corpus, 1), epoch(corpus_of(tmp_path, path, seed=1)))
    )
    assert first != second != other != first
    assert sorted(first) == sorted(other) != sorted(second), "a later epoch is cut into other rows"
    assert sorted(flat(first)) == sorted(flat(second))
    assert sorted(targets(epoch(corpus_of(tmp_path, path, order=1), 1))) == sorted(first)
    across = flat(targets(stream_of(corpus).batch(start, start + 7)) for start in range(0, 2 * len(first), 7))
    assert across[: 2 * len(first)] == first + second


@pytest.mark.parametrize("seed", range(12))
def test_each_token_is_a_target_once_in_training_or_validation_and_positions_restart(tmp_path, seed):
    draw = random.Random(seed)
    docs = [[*draw.sample(range(1, 290), draw.randint(1, 40)), 0] for _ in range(draw.choice([6, 20, 200]))]
    np.array(flat(docs), "<u2").tofile(tmp_path / "a.ds")
    np.cumsum([len(ids) for ids in docs]).astype("<u8").tofile(tmp_path / "a.ds.index")
    corpus = corpus_of(
        tmp_path, tmp_path / "a.ds", seq_len=draw.randint(1, 17), validation={"fraction": draw.uniform(0.02, 0.3)}
    )
    held = corpus.validation["source0"]
    batches = [epoch(corpus, seed), held.batch(0, len(held))]
    assert Counter(flat(flat(map(targets, batches)))) == Counter(flat(docs))
    pairs = Counter(zip([0, *flat(docs)], flat(docs), strict=False))
    for batch in batches:
        learnt = batch.labels != IGNORE
        assert batch.tokens == learnt.sum() > batch.labels.size - corpus.data.seq_len
        pairs.subtract(zip(batch.input_ids[learnt].tolist(), batch.labels[learnt].tolist(), strict=True))
        for ids, positions, count in zip(batch.input_ids, batch.position_ids, learnt.sum(1), strict=True):
            expected = [0]
            for id in ids[: count - 1]:
                expected.append(0 if id == 0 else expected[-1] + 1)
            assert positions[:count].tolist() == expected
    assert (
        sum((+pairs).values()) <= 2
    )  # A tail that is held out does not see the token before it, and an epoch wraps there.


def test_validation_takes_whole_documents_from_all_over_whatever_the_seed(tmp_path):
    texts = documents(1000)
    path, tok = write_jsonl(tmp_path / "a.jsonl", texts), tokenizer()
    corpora = [corpus_of(tmp_path, path, seed=seed, seq_len=64, validation={"fraction": 0.1}) for seed in (0, 1)]
    assert targets(corpora[0].validation["source0"].batch(0, 9)) == targets(
        corpora[1].validation["source0"].batch(0, 9)
    )
    layouts = corpora[0].training["source0"].layouts[0], corpora[0].validation["source0"].layout
    trained, held = (
        tok.decode(flat(targets(corpora[0].collate([layout.row(at) for at in range(len(layout))])))).split("</s>")[:-1]
        for layout in layouts
    )
    assert sorted(trained + held) == sorted(texts)
    assert 70 < len(held) < 130
    assert {texts.index(text) // 100 for text in held} == set(range(10))
    bytes_per_token = len("".join(held).encode()) / len(flat(encoded(held)))
    assert corpora[0].validation["source0"].bytes_per_token == pytest.approx(bytes_per_token)


def test_the_tail_of_a_single_document_is_held_out(tmp_path):
    text = " ".join(documents(40))
    (ids,) = encoded([text])
    corpus = corpus_of(tmp_path, write_jsonl(tmp_path / "a.jsonl", [text]), seq_len=512, validation={"fraction": 0.1})
    assert targets(corpus.validation["source0"].batch(0, 5)) == [ids[-round(len(ids) / 10) :]]


def test_without_isolation_positions_run_on(tmp_path):
    batch = epoch(corpus_of(tmp_path, write_jsonl(tmp_path / "a.jsonl", list("abcdefghijkl")), isolated=False))
    assert batch.position_ids.tolist() == [list(range(8))] * 3


def test_when_padding_is_the_end_token_real_ends_are_targets_and_padding_is_not(tmp_path, caplog):
    tok, texts = tokenizer(), ["zq", "zqzqz", "zqzqzqzq"]
    tok.pad_token = tok.eos_token
    z, q, end = *tok.encode("zq"), tok.eos_token_id
    batch = epoch(corpus_of(tmp_path, write_jsonl(tmp_path / "a.jsonl", texts), tok=tok, seq_len=5, packing=False))
    assert sorted(zip(batch.input_ids.tolist(), batch.labels.tolist(), strict=True)) == sorted(
        [
            ([z, q, end, end, end], [q, end, IGNORE, IGNORE, IGNORE]),
            ([z, q, z, q, z], [q, z, q, z, end]),
            ([z, q, z, q, z], [q, z, q, z, q]),
        ]
    )
    assert "longer than data.seq_len: 1." in caplog.text


@pytest.mark.parametrize("isolated", [True, False])
def test_a_packed_documents_logits_ignore_its_neighbour_only_with_isolation(tmp_path, isolated):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=290, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    )
    logits = []
    for first in ("zzz", "qqq"):
        batch = epoch(corpus_of(tmp_path, write_jsonl(tmp_path / f"{first}.jsonl", [first, "zqz"]), isolated=isolated))
        inputs = {name: torch.from_numpy(getattr(batch, name)) for name in ("input_ids", "position_ids")}
        logits.append(model(**inputs, use_cache=False).logits[0, 5:])
    assert torch.equal(*logits) == isolated


@seeded
@given(st.lists(st.integers(1, 50), max_size=200))
def test_packing_places_each_example_once_and_leaves_no_two_rows_that_fit_in_one(sizes):
    rows = best_fit(sizes, 50)
    fills = sorted(sum(sizes[index] for index in row) for row in rows)
    assert sorted(flat(rows)) == list(range(len(sizes)))
    assert all(fill <= 50 for fill in fills)
    assert len(fills) < 2 or fills[0] + fills[1] > 50


def test_reads_that_wait_are_made_together_and_come_back_in_order(monkeypatch):
    monkeypatch.setattr(arrays, "_SLOW_SECONDS", -1)
    together = threading.Barrier(14, timeout=30)

    def read(index):
        if index >= 2:
            together.wait()
        return index

    assert arrays.Fetcher()([lambda index=index: read(index) for index in range(16)]) == list(range(16))
