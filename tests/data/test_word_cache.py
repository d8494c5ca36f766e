"""The word cache gives the tokenizer's own ids, or steps aside."""

import pytest
from corpora import prose, tokenizer
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from framework.data import fim
from framework.data.encoder import Encoder

LLAMA_3 = r"(?i:'s|'t|'re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
PIECES = [*" \n\t\r\x1c\xa0.,_'(:7é日\u0301\u2581", "  ", "it", "'s", "the", "The", "river", "007", "</s>", "<think>"]
TRAINING = [prose(0, 2000), "".join(a + b for a in PIECES for b in PIECES) * 20]


def trained(split, *, afterwards=None, normalizer=None, added=()):
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer, backend.normalizer = split, normalizer
    trainer = trainers.BpeTrainer(vocab_size=900, special_tokens=["<unk>", "</s>"], show_progress=False)
    backend.train_from_iterator(TRAINING, trainer)
    backend.pre_tokenizer = afterwards or split
    backend.add_tokens(list(added))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", unk_token="<unk>")


def by_regex(pattern):
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    return pre_tokenizers.Sequence(steps)


UNSPLIT = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
# Each tokenizer, and whether the cache can serve it.
TOKENIZERS = {
    "gpt2": (lambda: trained(pre_tokenizers.ByteLevel(False)), True),
    "a space before each text": (lambda: trained(pre_tokenizers.ByteLevel(True)), True),
    "llama 3": (lambda: trained(by_regex(LLAMA_3)), True),
    "qwen": (lambda: trained(by_regex(LLAMA_3), normalizer=normalizers.NFC(), added=["<think>", "  "]), True),
    "llama 2": (lambda: trained(pre_tokenizers.Metaspace(), afterwards=UNSPLIT), True),
    "t5": (lambda: tokenizer("unigram"), True),
    "merges across spaces": (lambda: trained(UNSPLIT), False),
    "lines in one piece": (lambda: trained(by_regex(r"\n")), False),
    "symbols with their spaces": (lambda: trained(by_regex(r"[\r\n]|\s*[\p{L}\p{N}\p{P}]+")), False),
    "an added phrase": (lambda: trained(pre_tokenizers.ByteLevel(False), added=["the river"]), False),
    "a normalizer that prepends": (lambda: tokenizer("llama"), False),
}


@pytest.mark.parametrize("name", TOKENIZERS)
def test_any_text_gets_the_tokenizers_own_ids(name, monkeypatch):
    monkeypatch.setattr(fim, "_REMEMBERED_CHARACTERS", 500)
    build, is_served = TOKENIZERS[name]
    cache = fim.WordCache(encoder := Encoder(build()))
    assert (cache._word is not None) == is_served

    @settings(max_examples=150, derandomize=True, deadline=None)
    @given(st.lists(st.lists(st.sampled_from(PIECES), max_size=30).map("".join), max_size=3))
    def check(texts):
        assert cache.encode(texts) == encoder.encode(texts)
        assert sum(map(len, cache._ids)) <= 500

    check()


def test_any_ids_get_the_tokenizers_own_text():
    (given_tokenizer := tokenizer()).add_tokens(["né 日", "é"])
    cache = fim.WordCache(encoder := Encoder(given_tokenizer))
    assert cache._bytes

    @settings(max_examples=300, derandomize=True, deadline=None)
    @given(st.lists(st.integers(0, encoder.size + 2)))
    def check(ids):
        assert cache.decode(ids) == encoder.decode(ids)

    check()
