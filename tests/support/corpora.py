"""Small corpora and tokenizers for the data tests, and writers of each format."""

import csv
import json
import random
import warnings
from functools import cache

import numpy as np
import pyarrow
import pytest
from pydantic import TypeAdapter
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from framework.config.data import DataConfig
from framework.data.batch import IGNORE
from framework.data.corpus import open_corpus
from framework.data.demand import Demand
from framework.data.pipeline import prepare
from framework.data.stock import Stock

WORDS = "the of a river stone light café naïve 日本語 🙂 007 3.50 walks under over, bright. (quiet) it's x=1;".split()  # noqa: SIM905
CHAT_TEMPLATE = (
    "{% for turn in messages %}<|start|>{{ turn.role }}\n{{ turn.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def prose(seed, words):
    draw = random.Random(seed)
    return "".join(draw.choice(WORDS) + draw.choice("       \n") for _ in range(words)).strip()


def documents(count, seed=0, longest=30):
    """Each starts with its number, so no two are the same."""
    draw = random.Random(seed)
    return [f"{index} {prose(draw.random(), draw.randint(1, longest))}" for index in range(count)]


@cache
def _trained(kind):
    texts = [prose(0, 3000), "0123456789 abcdefghijklmnopqrstuvwxyz <|/>"]
    if kind == "bytes":  # As GPT-2.
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=290, special_tokens=["</s>"], initial_alphabet=alphabet)
    elif kind == "llama":  # As Llama 2: a space goes before each text, and a token before that.
        backend = Tokenizer(models.BPE(unk_token="<unk>"))
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        backend.pre_tokenizer = pre_tokenizers.Split("\n", "isolated")
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
        trainer = trainers.BpeTrainer(vocab_size=110, special_tokens=["<unk>", "<s>", "</s>"])
    else:  # As T5, whose special tokens are pieces of the model itself.
        backend = Tokenizer(models.Unigram())
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        trainer = trainers.UnigramTrainer(vocab_size=100, special_tokens=["<unk>", "</s>"], unk_token="<unk>")
    trainer.show_progress = False
    backend.train_from_iterator(texts, trainer)
    return backend.to_str()


def tokenizer(kind="bytes"):
    unknown = {} if kind == "bytes" else {"unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(_trained(kind)), eos_token="</s>", **unknown)


def encoded(texts, tok=None):
    """What transformers makes of each document."""
    tok = tok or tokenizer()
    return [[*tok.encode(text, split_special_tokens=True), tok.eos_token_id] for text in texts]


def flat(rows):
    return [item for row in rows for item in row]


def data_config(folder, *sources, **settings):
    sources = [source if isinstance(source, dict) else {"path": source} for source in sources]
    sources = [{**source, "path": str(source["path"])} for source in sources]
    return DataConfig(**{"seq_len": 8, "validation": None, "cache_dir": folder / "cache", **settings}, sources=sources)


def corpus_of(folder, *sources, resumed=False, tok=None, seed=0, isolated=True, order=2, after=None, **settings):
    """`after` is the corpus that the run has had before."""
    data, tok = data_config(folder, *sources, **settings), tok or tokenizer()
    stocks = prepare(data, tok, Demand(seed, order, data.paths if resumed else (), after.stocks if after else {}))
    corpus = open_corpus(data, tok, seed=seed, isolated=isolated, stocks=stocks, order=order)
    corpus.stocks = json_copy(stocks)
    return corpus


def json_copy(stocks):
    """As a checkpoint would store them."""
    adapter = TypeAdapter(dict[str, Stock])
    return adapter.validate_json(adapter.dump_json(stocks))


def stored(corpus, name="source0"):
    """The ids of each document in the store."""
    return documents_in(corpus.training[name].store)


def documents_in(store):
    ids, bounds = store.read(0, store.tokens), store.bounds(0, store.documents)
    return [part.tolist() for part in np.split(ids, bounds[1:-1])]


def read(folder, path, **source):
    """The documents of a source, as text again."""
    corpus = corpus_of(folder, {"path": path, **source}, seq_len=1)
    return [corpus.encoder.tokenizer.decode(ids[:-1]) for ids in stored(corpus)]


def stream_of(corpus, history=None, position=0):
    """With stages that start at a number of samples."""
    return corpus.stream(lambda span: int(span.amount), history, position)


def epoch(corpus, number=0):
    rows = sum(map(len, corpus.training.values()))
    return stream_of(corpus).batch(number * rows, (number + 1) * rows)


def targets(batch):
    return [row[row != IGNORE].tolist() for row in batch.labels]


def write_jsonl(path, records):
    records = [record if isinstance(record, dict) else {"text": record} for record in records]
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), encoding="utf-8")
    return path


def write_megatron(prefix, docs, dtype="<u2"):
    """Each document is cut into sequences of five, as Megatron's sentence splitting might."""
    with warnings.catch_warnings(action="ignore"):  # It names each optional kernel that is not installed.
        datasets = pytest.importorskip("megatron.core.datasets.indexed_dataset")
    builder = datasets.IndexedDatasetBuilder(f"{prefix}.bin", np.dtype(dtype).type)
    for ids in docs:
        builder.add_document(ids, [len(ids[at : at + 5]) for at in range(0, len(ids), 5)])
    builder.finalize(f"{prefix}.idx")
    return prefix.with_suffix(".bin")


def write_llmc(path, ids, magic=20240520, version=1, dtype="<u2"):
    path.write_bytes(np.array([magic, version, len(ids), *[0] * 253], "<i4").tobytes() + np.array(ids, dtype).tobytes())
    return path


def write_datatrove(path, docs, width=2):
    from datatrove.pipeline.tokens.tokenizer import TokenizedFile

    file = TokenizedFile(
        str(path.parent), path.name, tokenizer_name_or_path="a/b", save_final_metadata=True, token_size=width
    )
    for ids in docs:
        file.write(ids, None)
    file.close()
    return path


def write_lance(path, **columns):
    import lance

    lance.write_dataset(pyarrow.table(columns), path, max_rows_per_file=max(len(*columns.values()) // 3, 1))
    return path


def write_text_format(kind, folder, texts):
    """A source of `texts` in a format, written by that format's own library."""
    table = pyarrow.table({"id": range(len(texts)), "text": texts})
    path = folder / f"corpus.{kind}"
    if kind == "text":
        path.mkdir()
        for index, text in enumerate(texts):
            (path / f"{index:04}.train").write_text(text, encoding="utf-8")
    elif kind == "jsonl":
        write_jsonl(path, table.to_pylist())
    elif kind == "json":
        path.write_text(json.dumps(table.to_pylist(), indent=2))
    elif kind in ("csv", "tsv"):
        with open(path, "w", newline="", encoding="utf-8") as file:
            csv.writer(file, "excel" if kind == "csv" else "excel-tab").writerows([("id", "text"), *enumerate(texts)])
    elif kind == "parquet":
        from pyarrow import parquet

        parquet.write_table(table, path, row_group_size=7)
    elif kind == "arrow":
        with pyarrow.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table, 7)
    elif kind == "lance":
        write_lance(path, text=texts)
    elif kind == "saved":
        from datasets import Dataset, DatasetDict

        DatasetDict(train=Dataset(table), test=Dataset(table.slice(0, 2))).save_to_disk(
            path, num_shards={"train": 2, "test": 1}
        )
    elif kind == "hub":
        (path / "en").mkdir(parents=True)
        write_jsonl(path / "en/a.jsonl", texts[:5])
        write_jsonl(path / "en/b.jsonl", texts[5:])
        write_jsonl(path / "test.jsonl", texts[:2])
        splits = [{"split": "train", "path": "en/*"}, {"split": "test", "path": "test.jsonl"}]
        configs = [{"config_name": "en", "data_files": splits}, {"config_name": "de", "data_files": "test.jsonl"}]
        (path / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
        return {"path": str(path), "format": "hub", "config": "en"}
    return {"path": str(path)}


def write_token_format(kind, folder, docs):
    """A source of token ids. nanoGPT and llm.c have no library to write them with."""
    if kind == "megatron":
        path = write_megatron(folder / "corpus", docs)
    elif kind == "nanogpt":
        np.array(flat(docs), "<u2").tofile(path := folder / "train.bin")
    elif kind == "llmc":
        path = write_llmc(folder / "train.bin", flat(docs))
    elif kind == "datatrove":
        path = write_datatrove(folder / "corpus.ds", docs)
    elif kind == "lance-tokens":
        path = write_lance(folder / "corpus.lance", value=flat(docs))
    else:
        path = write_lance(folder / "corpus.lance", input_ids=docs)
    return {"path": str(path)}


TEXT_FORMATS = ["text", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "lance", "saved", "hub"]
TOKEN_FORMATS = ["megatron", "nanogpt", "llmc", "datatrove", "lance-tokens", "lance-lists"]
