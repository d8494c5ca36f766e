import json
from collections import Counter

import pytest
from corpora import corpus_of, documents, stream_of, targets, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st

from framework.data.order import Mixture

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
NAMES = {name: f"tokens of {name}" for name in "abcde"}
weights = st.dictionaries(st.sampled_from("abcde"), st.integers(1, 12), min_size=1)


def drawn(mixture, start, stop):
    return [(share.name, position) for share, position in map(mixture.locate, range(start, stop))]


@seeded
@given(weights, st.integers(0, 10**12))
def test_every_block_holds_the_weights_exactly(weights, block):
    size = sum(weights.values())
    samples = drawn(Mixture(NAMES, [(0, weights)]), block * size, (block + 1) * size)
    for name, weight in weights.items():
        assert [at for source, at in samples if source == name] == list(range(block * weight, (block + 1) * weight))


@seeded
@given(st.lists(st.tuples(weights, weights, st.integers(1, 40), st.integers(0, 150)), min_size=1, max_size=5))
def test_no_sample_is_lost_or_repeated_through_stages_and_resumes(starts):
    history, position, samples = [], 0, []
    for first, later, length, stage in starts:
        mixture = Mixture(NAMES, [(0, first), (stage, later)], history, position)
        assert drawn(mixture, 0, position) == samples
        samples += drawn(mixture, position, position + length)
        for sample in range(position, position + length):
            assert samples[sample][0] in (later if sample >= stage else first)
        history, position = json.loads(json.dumps(mixture.history)), position + length
    for name, count in mixture.consumed(position).items():
        assert [at for source, at in samples if source == name] == list(range(count))


@seeded
@given(weights, weights, st.integers(0, 60), st.integers(0, 60))
def test_a_resume_with_the_same_config_changes_nothing(first, later, stage, position):
    unbroken = Mixture(NAMES, stages := [(0, first), (stage, later)])
    assert drawn(Mixture(NAMES, stages, unbroken.history, position), 0, 120) == drawn(unbroken, 0, 120)


def test_decimal_weights_hold_as_written():
    mixture = Mixture(NAMES, [(0, {"a": 0.7, "b": 0.2, "c": 0.1})])
    assert Counter(name for name, _ in drawn(mixture, 10**15, 10**15 + 10)) == {"a": 7, "b": 2, "c": 1}


@pytest.fixture
def sources(tmp_path):
    paths = {
        name: write_jsonl(tmp_path / f"{name}.jsonl", documents(10 * (seed + 1), seed))
        for seed, name in enumerate("abc")
    }
    return lambda **weights: [{"name": name, "path": paths[name], "weight": weight} for name, weight in weights.items()]


def test_each_source_resumes_from_its_own_position_when_the_mixture_changes_and_a_source_is_added(tmp_path, sources):
    before = stream_of(corpus_of(tmp_path, *sources(a=1, b=1)))
    after = stream_of(corpus_of(tmp_path, *sources(c=1, a=2, b=1)), before.history, 10)
    rows = targets(before.batch(0, 10)) + targets(after.batch(10, 50))
    names = [after.locate(sample)[0] for sample in range(50)]
    assert Counter(names) == {"a": 5 + 20, "b": 5 + 10, "c": 10}
    for name, count in Counter(names).items():
        alone = corpus_of(tmp_path, *sources(**{name: 1}))
        assert [row for row, source in zip(rows, names, strict=True) if source == name] == targets(
            stream_of(alone).batch(0, count)
        )
        assert after.epochs(50)[name] == count / len(alone.training[name])


def test_a_renamed_source_resumes_and_one_with_other_data_starts_over(tmp_path, sources):
    before = stream_of(corpus_of(tmp_path, *sources(a=1, b=1)))
    a, c = sources(a=1, c=1)
    epochs = stream_of(corpus_of(tmp_path, {**a, "name": "new"}, {**c, "name": "b"}), before.history, 10).epochs(10)
    assert epochs == {"new": before.epochs(10)["a"], "b": 0}


def test_by_default_an_epoch_of_the_mixture_is_an_epoch_of_each_source(tmp_path, sources):
    corpus = corpus_of(tmp_path, *sources(a=None, b=None, c=None), validation={"fraction": 0.1})
    rows = round(1 / corpus.rates(1).epochs)
    assert stream_of(corpus).epochs(rows) == {"a": 1, "b": 1, "c": 1}
    assert list(corpus.validation) == ["a", "b", "c"]


def test_a_stage_takes_over_at_its_start(tmp_path, sources):
    stages = [{"start": 6, "weights": {"b": 1}}]
    stream = stream_of(corpus_of(tmp_path, *sources(a=1, b=0), stages=stages))
    assert "".join(stream.locate(sample)[0] for sample in range(9)) == "aaaaaabbb"
