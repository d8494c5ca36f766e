"""What releases have stored, which every later release must open, resume and reproduce.

Never make fixtures/v1 again: a new format gets a new folder beside it. It holds a run of fixtures/v1/run.yaml that was
stopped at step 4 on 2 ranks under ZeRO-2, its token store, and the batches and the curve of the unbroken run.

fixtures/v2 holds a run of its own run.yaml, stopped at step 2 on 4 ranks with `parallel.tensor=2`, whose checkpoint is
of version 2, and the curve of one process. Never make it again either.

fixtures/mirror-v1 holds the mirror of a run on bare token ids that was stopped at step 2, that run's mirror-id, the
curve of the unbroken run, and the record by which a process on another host says what it reads from a cache.

fixtures/order-v2 holds a run of its run.yaml on the files of text/, with a store of version 2. It repeated its first
sample, grew after step 3 to a `max_tokens` of 900, and was stopped at step 5. The batches and the curve end at step 16.
"""

import json
import os
import shutil
from pathlib import Path

import fsspec
import pytest
from commands import figures, pretrain
from runs import FIXTURES, assert_close, log_of, train
from transformers import AutoModelForCausalLM, AutoTokenizer

from framework import load_config
from framework.checkpoint.manifest import Checkpoint, CorruptCheckpointError
from framework.checkpoint.reader import CheckpointReader
from framework.cli import main
from framework.data import preparation
from framework.data.corpus import open_corpus
from framework.data.loader import CorpusLoader
from framework.data.provenance import Passage, Provenance
from framework.run.compatibility import check_resumable_config
from framework.run.resume_point import ResumePoint
from framework.system.errors import UserError


@pytest.fixture
def v1(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "v1", tmp_path / "v1"))
    return tmp_path / "v1"


def batches(config, tokenizer, steps):
    corpus = open_corpus(config.data, tokenizer, seed=config.run.seed, isolated=True, order=1)
    loader = CorpusLoader(config, {config.data.seq_len: corpus}, {})
    parts = ("input_ids", "labels", "position_ids")
    return {str(step): {part: getattr(loader.batch(int(step)), part).tolist() for part in parts} for step in steps}


def test_the_token_store_opens_without_its_sources_and_gives_the_same_batches(v1):
    """The store was made from these URLs, which unlike paths are the same on every machine."""
    config = load_config(
        "run.yaml", ["data.sources.0.path=memory://text.jsonl", "data.sources.1.path=memory://pairs.jsonl"]
    )
    golden = json.loads((v1 / "batches.json").read_text())
    assert batches(config, AutoTokenizer.from_pretrained("run/model"), golden) == golden


def test_without_its_sources_the_store_tells_a_documents_number_and_its_sources_path(v1):
    config = load_config(
        "run.yaml", ["data.sources.0.path=memory://text.jsonl", "data.sources.1.path=memory://pairs.jsonl"]
    )
    corpus = open_corpus(config.data, AutoTokenizer.from_pretrained("run/model"), seed=0, isolated=True, order=1)
    name, layout = next(iter(corpus.training.items()))
    passage = Passage(name, layout.store.document_start(4), None)
    assert Provenance(corpus).origin_of(passage) == ("memory://text.jsonl", None, 5, None)


def test_a_run_with_stages_and_users_state_resumes_and_its_store_gives_lines(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "v2-extended", tmp_path / "v2"))
    config = load_config("run/config.yaml", ["data.sources.0.path=memory://text.jsonl"])
    corpus = open_corpus(config.data, AutoTokenizer.from_pretrained("run/model"), seed=0, isolated=True, order=1)
    passage = Passage("text", corpus.training["text"].store.document_start(4), None)
    assert Provenance(corpus).origin_of(passage) == ("memory:///text.jsonl", 5, 5, None)
    rows = train(load_config("run/config.yaml", ["data.sources.0.path=text.jsonl", "run.stop_after_step=null"]))
    expected = json.loads(Path("curve.json").read_text())
    assert_close(rows, expected)
    assert rows[-1]["tally/sum"] == pytest.approx(expected[-1]["tally/sum"])


def test_a_checkpoint_of_version_3_resumes_on_its_curve_and_keeps_its_plan(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "v3", tmp_path / "v3"))
    saved = Checkpoint.find(tmp_path / "v3/run").manifest.plan
    assert_close(
        train(load_config("run/config.yaml", ["run.stop_after_step=null"])), json.loads(Path("curve.json").read_text())
    )
    plan = Checkpoint.find(tmp_path / "v3/run").manifest.plan
    assert (plan.starts, plan.rates, plan.isolated) == (saved.starts, saved.rates, True)
    assert [stage.micro_batch for stage in plan.stages] == [stage.micro_batch for stage in saved.stages]


def test_the_plan_of_version_2_is_read_from_its_state():
    plan = Checkpoint.find(FIXTURES / "v2-extended/run").manifest.plan
    assert (plan.ranks, plan.precision, plan.isolated, plan.starts) == (1, "fp32", True, {"train 25 %": 1})
    assert [(stage.global_batch_size, stage.seq_len, stage.micro_batch) for stage in plan.stages][1] == (2, 30, 2)


def test_the_sources_give_the_same_batches_when_they_are_tokenized_anew(v1, capsys):
    shutil.rmtree("store")
    for step, batch in json.loads((v1 / "batches.json").read_text()).items():
        with pytest.raises(SystemExit, match="0"):
            main(["inspect", "run.yaml", "--step", step, "--json"])
        assert json.loads(capsys.readouterr().out) == batch


def test_the_checkpoint_resumes_on_its_curve_from_its_own_config(v1):
    local = ["data.sources.0.path=text.jsonl", "data.sources.1.path=pairs.jsonl"]
    config = load_config("run/config.yaml", [*local, "train.deepspeed=null", "run.stop_after_step=null"])
    assert_close(train(config), json.loads((v1 / "curve.json").read_text()))
    AutoModelForCausalLM.from_pretrained("run/final")


def test_a_run_of_order_1_keeps_all_of_a_source_when_its_recipe_gains_max_tokens_auto(v1):
    config = load_config("run.yaml", ["data.sources.0.max_tokens=auto", "run.stop_after_step=6"])
    train(config)
    assert_close(train(config.changed(run={"stop_after_step": None})), json.loads((v1 / "curve.json").read_text()))


def test_a_store_of_version_1_serves_a_resume_as_it_is_but_not_under_other_settings(v1, monkeypatch):
    for name in ("text.jsonl", "pairs.jsonl"):
        fsspec.filesystem("memory").pipe(name, (v1 / name).read_bytes())
    inputs = {
        json.loads(path.read_text())["path"]: json.loads(path.read_text())["inputs"]
        for path in v1.glob("store/sources/*")
    }
    monkeypatch.setattr(preparation, "hash_inputs", lambda files, source: inputs[source.path])  # As if untouched since.
    train(config := load_config("run/config.yaml", ["train.deepspeed=null", "run.stop_after_step=5"]))
    assert "Preparing" not in log_of(config)
    with pytest.raises(UserError, match="has other content"):
        train(load_config("run/config.yaml", ["run.stop_after_step=6", "data.sources.0.limit=30"]))


@pytest.mark.parametrize("has_store", [True, False])
def test_a_grown_run_of_order_2_resumes_from_its_store_alone_or_from_its_files_alone(tmp_path, monkeypatch, has_store):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "order-v2", tmp_path / "fixture"))
    shutil.rmtree("text" if has_store else "store")
    overrides = ["run.stop_after_step=null", *["data.sources.0.path=text"] * (not has_store)]
    for step, batch in json.loads(Path("batches.json").read_text()).items():
        assert figures("inspect", "run/config.yaml", *overrides, f"--step={step}") == batch
    assert_close(train(load_config("run/config.yaml", overrides)), json.loads(Path("curve.json").read_text()))


def test_a_new_run_of_order_2_draws_the_same_sample(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "order-v2", tmp_path / "fixture"))
    rows = train(load_config("run.yaml", ["run.dir=new", "data.sources.0.path=text", "run.stop_after_step=3"]))
    assert_close(rows, json.loads(Path("curve.json").read_text())[:3])


def test_a_key_that_is_newer_than_the_checkpoint_counts_as_its_default(v1):
    checkpoint = Checkpoint.find(v1 / "run")
    config = checkpoint.config
    del checkpoint.manifest.config["data"]["fim"]["spm_rate"]
    check_resumable_config(point := ResumePoint(checkpoint, is_own=True), config)
    with pytest.raises(UserError, match=r"data\.fim\.spm_rate was 0\.5, and is 0\.9"):
        check_resumable_config(point, load_config("run/config.yaml", ["data.fim.spm_rate=0.9"]))


def test_a_checkpoint_with_a_key_of_a_later_release_asks_for_an_upgrade(v1):
    checkpoint = Checkpoint.find(v1 / "run")
    checkpoint.manifest.config["train"]["novelty"] = 1
    with pytest.raises(UserError, match=r"Upgrade pretrain-framework.*novelty"):
        check_resumable_config(ResumePoint(checkpoint, is_own=True), load_config("run/config.yaml"))


@pytest.mark.parametrize("version", [1, 2])
def test_each_version_of_the_checkpoint_verifies_and_shows_a_flipped_bit(tmp_path, version):
    checkpoint = Checkpoint.find(shutil.copytree(FIXTURES / f"v{version}/run", tmp_path / "run"))
    assert checkpoint.manifest.format_version == version
    CheckpointReader(checkpoint).verify()
    path = checkpoint.path / "rank-00001.safetensors"
    intact = path.read_bytes()
    for at in (-30, intact.index(b"F32"), intact.index(b"[0, ") + 1):
        path.write_bytes(intact[:at] + bytes([intact[at] ^ 1]) + intact[at:][1:])
        with pytest.raises(CorruptCheckpointError, match=r"rank-00001\.safetensors"):
            CheckpointReader(checkpoint).verify()


def test_a_checkpoint_of_version_2_with_boxes_resumes_on_its_curve(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "v2", tmp_path / "v2"))
    layouts = Checkpoint.find(tmp_path / "v2/run").manifest.layouts
    assert {len(each) for layout in layouts for each in layout} == {3, 5}
    assert_close(train(config := load_config("run.yaml")), json.loads((tmp_path / "v2/curve.json").read_text()))
    assert "Resuming from step 2" in log_of(config)


def test_a_checkpoint_of_version_1_resumes_under_fsdp(v1):
    assert_close(train(load_config("run.yaml", ["parallel.fsdp=true"]), 2), json.loads((v1 / "curve.json").read_text()))


def test_a_mirror_of_version_1_resumes_on_its_curve(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "mirror-v1", tmp_path / "fixture"))
    assert "is intact" in pretrain("verify", f"file://{Path('mirror').absolute()}")
    assert_close(train(config := load_config("run.yaml")), json.loads(Path("curve.json").read_text()))
    assert "Resuming from step 2" in log_of(config)
    assert Path("run/mirror-id").read_text() == Path("mirror-id").read_text()
    assert Checkpoint.find(Path("mirror")).step == 4


def test_a_readers_record_of_version_1_keeps_what_it_names(tmp_path, monkeypatch):
    monkeypatch.setenv("PRETRAIN_CACHE", str(tmp_path))
    for name in ("node-0", "node-1", "readers/0a1b"):
        (tmp_path / "compiled" / name).mkdir(parents=True)
        os.utime(tmp_path / "compiled" / name, (0, 0))
    shutil.copyfile(FIXTURES / "mirror-v1/reader.json", tmp_path / "compiled/readers/0a1b/owner.json")
    pretrain("cache", "--prune")
    assert [path.name for path in tmp_path.glob("compiled/node-*")] == ["node-0"]
