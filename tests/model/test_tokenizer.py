import io
import json
import shutil

import numpy as np
import pytest
import sentencepiece
from commands import figures, pretrain, refusal
from corpora import CHAT_TEMPLATE, documents, tokenizer, write_jsonl, write_token_format
from runs import TINY, train
from transformers import AutoTokenizer, GPT2Config, LlamaConfig

from framework.config import Config
from framework.data.encoder import tokenizer_fingerprint
from framework.data.sample import Sample
from framework.model.tokenizer import added_tokens, build_tokenizer, complete_tokenizer
from framework.system.errors import UserError

TEXTS = documents(200)
SENTINELS = ["<fim_prefix>", "<fim_middle>", "<fim_suffix>", "<fim_pad>"]


def training(folder, *sources, kind="bpe", data=None, **tokenizer):
    folder.mkdir(exist_ok=True)
    sources = sources or [{"path": str(write_jsonl(folder / "a.jsonl", TEXTS))}]
    data = {"sources": sources, "cache_dir": folder / "cache", **(data or {})}
    return Config(tokenizer={"train": {"kind": kind, "vocab_size": 300}, **tokenizer}, data=data)


@pytest.mark.parametrize("kind", ["bpe", "char"])
def test_training_gives_the_same_lossless_tokenizer_anywhere(tmp_path, kind):
    one, other = (build_tokenizer(training(tmp_path / name, kind=kind)) for name in "ab")
    assert tokenizer_fingerprint(one) == tokenizer_fingerprint(other)
    assert [one.decode(one.encode(text)) for text in TEXTS] == TEXTS
    assert len(one) == (300 if kind == "bpe" else len(set("".join(TEXTS))) + 2)


def test_a_trained_tokenizer_is_cached(tmp_path, monkeypatch):
    config = training(tmp_path)
    first = build_tokenizer(config)
    monkeypatch.setattr(Sample, "__iter__", lambda self: pytest.fail("It is trained again."))
    assert build_tokenizer(config).get_vocab() == first.get_vocab()


@pytest.mark.parametrize("kind", ["bpe", "char"])
@pytest.mark.parametrize("model", [None, LlamaConfig, GPT2Config])
def test_a_tokenizer_keeps_its_fingerprint_when_saved_and_loaded(tmp_path, kind, model):
    config = training(tmp_path, kind=kind, data={"fim": {}}, add_tokens=["<new>"], chat_template=CHAT_TEMPLATE)
    built = build_tokenizer(config)
    built.save_pretrained(tmp_path / "saved")
    if model:
        model().save_pretrained(tmp_path / "saved")
    loaded = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert loaded.chat_template == CHAT_TEMPLATE
    assert tokenizer_fingerprint(loaded) == tokenizer_fingerprint(built)
    assert tokenizer_fingerprint(complete_tokenizer(loaded, config)) == tokenizer_fingerprint(built)


def test_a_resume_with_an_added_source_keeps_the_saved_tokenizer(tmp_path):
    first = build_tokenizer(training(tmp_path), tmp_path / "saved")
    first.save_pretrained(tmp_path / "saved")
    write_jsonl(tmp_path / "b.jsonl", ["something else entirely " * 500])
    more = training(tmp_path, *({"path": str(tmp_path / name)} for name in ("a.jsonl", "b.jsonl")))
    assert tokenizer_fingerprint(build_tokenizer(more, tmp_path / "saved")) == tokenizer_fingerprint(first)
    assert tokenizer_fingerprint(build_tokenizer(more)) != tokenizer_fingerprint(first)


def test_the_sample_is_spread_over_sources_and_files(tmp_path):
    for letter, size in {"a": 10, "b": 9000, "c": 9000, "d": 9000}.items():
        (tmp_path / f"{letter}.txt").write_text(letter * size)
    data = training(tmp_path, {"path": str(tmp_path / "[abc].txt")}, {"path": str(tmp_path / "d.txt")}).data
    text = "".join(Sample(data, 1000))
    assert [text.count(letter) for letter in "abcd"] == [10, 245, 245, 500]


def test_added_tokens_and_sentinels_get_distinct_new_ids_and_a_tokenizers_own_are_reused():
    config = Config(tokenizer={"add_tokens": ["<new>"]}, data={"fim": {}})
    size, tok = len(tokenizer()), complete_tokenizer(tokenizer(), config)
    assert sorted(tok.convert_tokens_to_ids(["<new>", *SENTINELS])) == list(range(size, size + 5))
    assert set(tok.get_vocab()) - set(tokenizer().get_vocab()) <= set(added_tokens(config))
    own = tokenizer()
    own.add_tokens([name.replace("<", "<|").replace(">", "|>") for name in SENTINELS])
    assert len(complete_tokenizer(own, Config(data={"fim": {}}))) == size + 4


def test_the_models_own_tokenizer_is_the_default_and_a_bare_file_finds_its_end_token(tmp_path):
    tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "bare").mkdir()
    path = shutil.copy(tmp_path / "model/tokenizer.json", tmp_path / "bare")
    for config in (
        Config(model={"pretrained": str(tmp_path / "model")}),
        Config(model={"config": str(tmp_path / "model")}),
        Config(tokenizer={"pretrained": path}),
        Config(tokenizer={"pretrained": str(tmp_path / "bare")}),
    ):
        assert tokenizer_fingerprint(build_tokenizer(config)) == tokenizer_fingerprint(tokenizer())


def test_a_missing_tokenizer_is_a_clear_error(tmp_path):
    GPT2Config().save_pretrained(tmp_path / "model")
    for config, message in [
        (Config(model={"config": {"model_type": "llama"}}), "brings no tokenizer"),
        (Config(model={"pretrained": str(tmp_path / "model")}), r"model\.pretrained: .*tokenizer\.train"),
        (Config(tokenizer={"pretrained": str(tmp_path / "none")}), r"tokenizer\.pretrained: .* does not exist"),
        (training(tmp_path, write_token_format("nanogpt", tmp_path, [[1, 2]])), "the one that wrote them"),
    ]:
        with pytest.raises(UserError, match=message):
            build_tokenizer(config)


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_a_sentencepiece_model_gives_its_own_ids_however_it_is_named(tmp_path, tiny, corpus, kind):
    texts, model = [json.loads(line)["text"] for line in corpus.read_text().splitlines()], io.BytesIO()
    options = {"model_type": kind, "vocab_size": 283, "byte_fallback": True, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(texts), model_writer=model, **options)
    reference, texts = (
        sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()),
        [*texts[:9], " a  façade\n中"],
    )
    (folder := tmp_path / "tok").mkdir()
    for file in (named := tmp_path / "spm_283.model", folder / "tokenizer.model"):
        file.write_bytes(model.getvalue())
    train(config := tiny("run", f"tokenizer.pretrained={named}", "train.duration=1"))
    exported = AutoTokenizer.from_pretrained(config.run.dir / "final")
    for found in (exported, build_tokenizer(tiny("run", f"tokenizer.pretrained={folder}"))):
        assert found(texts, add_special_tokens=False).input_ids == reference.encode(texts)
        assert found.eos_token_id == reference.eos_id()
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    assert len(build_tokenizer(tiny("run", f"tokenizer.pretrained={folder}"))) == 283
    named.write_text("IQ== 0\n")
    with pytest.raises(UserError, match=r"spm_283.model'\. \(it is not a SentencePiece model"):
        build_tokenizer(tiny("run", f"tokenizer.pretrained={named}"))


def test_token_files_train_from_a_stated_vocabulary_size(tmp_path, tiny, corpus):
    ids = np.random.default_rng(0).integers(0, 11, 3000).astype("<u2")
    ids.tofile(tmp_path / "train.bin")
    ids[:500].tofile(tmp_path / "val.bin")
    settings = [f"data.sources.0.path={tmp_path / 'train.bin'}", "tokenizer={}", "train.duration=2"]
    settings.append(f"data.validation.sources=[{{path: {tmp_path / 'val.bin'}}}]")
    assert "state model.config.vocab_size" in refusal("run", TINY, f"run.dir={tmp_path / 'run'}", *settings)
    assert "ids run from 0 to 9" in refusal("prepare", TINY, *settings, "model.config.vocab_size=10")
    settings.append("model.config.vocab_size=11")
    assert "need a tokenizer" in refusal("prepare", TINY, *settings, f"data.sources.1.path={corpus}")

    batch = figures("inspect", TINY, *settings, "--step=1")
    assert all(bytes(row) in bytes(ids.tolist()) for row in batch["labels"])
    assert batch["position_ids"] == [list(range(24))] * 6  # No id is taken for the end of a document.
    ended = figures("inspect", TINY, *settings, "data.sources.0.end_token=3", "--step=1")
    assert ended["position_ids"] != batch["position_ids"]

    train(tiny("run", *settings, "run.stop_after_step=1"))
    assert {key for key in train(tiny("run", *settings))[-1] if "eval" in key} == {"eval/loss", "eval/perplexity"}
    assert "write the prompt as ids" in refusal("generate", tmp_path / "run", "--prompt=ROMEO")
    assert json.loads((tmp_path / "run/final/config.json").read_text())["vocab_size"] == 11
    assert set(pretrain("generate", tmp_path / "run", "--prompt=1 2 10").split()) <= set(map(str, range(11)))
    assert "need a tokenizer" in refusal("eval", tmp_path / "run", "--data", corpus)
