"""A pipeline does all that one process does. `test_layouts.py` has it beside each other axis, on 13 families."""

import pytest
import torch
from layouts import assert_follows, config_of, save_family
from ranks import on_ranks
from runs import At, log_of, metrics, samples, train

from framework import Trainer
from framework.distributed.parallel_dims import ParallelDims
from framework.model.kernels.attention import VarlenAttention, attend_through_mask
from framework.model.parallel.cutting import balanced_cuts
from framework.model.parallel.layout import Layout

INTERLEAVED = "parallel={pipeline: 2, interleave: 2}"


def layers_of(config):
    return [{key: value for key, value in row.items() if key.startswith("layers/")} for row in metrics(config)]


def test_tied_weights_experts_muon_stages_samples_and_layer_metrics_follow_one_process(tmp_path):
    """The first stage has no router, and the last stage of the run has fewer micro-batches than there are ranks."""
    save_family(
        "deepseek_v3", tmp_path / "base", num_hidden_layers=4, first_k_dense_replace=3, tie_word_embeddings=True
    )
    common = ["optimizer.name=muon", "optimizer.normuon=true", "train.router_loss_weight=0.1", "log.layers=1"]
    common += ["train.global_batch_size=8", "train.stages=[{start: 2, seq_len: 16, global_batch_size: 2}]"]
    common += ["eval.prompts=[the cat]", "eval.generation.max_new_tokens=4", "model.gradient_checkpointing=0.5"]
    train(alone := config_of(tmp_path, "alone", *common))
    train(split := config_of(tmp_path, "split", *common, INTERLEAVED), 2)
    assert_follows(split, alone)
    assert [each["text"] for each in samples(split)] == [each["text"] for each in samples(alone)] != []
    for row, expected in zip(layers_of(split), layers_of(alone), strict=True):
        assert row == pytest.approx(expected, rel=1e-3) and len(row) > 20


@pytest.mark.parametrize(
    ("family", "changes", "settings"),
    [
        pytest.param("ctrl", {}, [], id="a tied head with a bias", marks=pytest.mark.slow),
        pytest.param("zamba", {}, [], id="shared blocks that read the embedding", marks=pytest.mark.layouts),
        pytest.param(
            "llama", {}, ["model.lora={}", "tokenizer.add_tokens=[moon]"], id="lora", marks=pytest.mark.layouts
        ),
        pytest.param(
            "llama",
            {},
            ["data.packing=false", "model.chunked_loss=false", "model.freeze=[model.embed*, model.layers.0.*]"],
            id="trimmed rows and a frozen first stage",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_unusual_models_and_rows_follow_one_process(tmp_path, family, changes, settings):
    save_family(family, tmp_path / "base", **changes)
    train(alone := config_of(tmp_path, "alone", *settings))
    train(split := config_of(tmp_path, "split", *settings, "parallel.pipeline=2"), 2)
    assert_follows(split, alone)


@pytest.mark.slow
def test_a_stage_holds_only_its_own_weights_and_one_stages_failing_kernel_is_dropped_by_all(tmp_path):
    save_family("llama", tmp_path / "base", num_hidden_layers=4, tie_word_embeddings=False)
    config = config_of(tmp_path, "run", "parallel={pipeline: 2, interleave: 1}", "train.duration=1")

    def work():
        def attend(query, *rest):
            if len(query[0, 0]) < 100 and torch.distributed.get_rank() == 1:  # Its trial on plain tensors passes.
                raise RuntimeError("no kernel for this head")
            return attend_through_mask(query, *rest)

        VarlenAttention.devices, held = {"cpu"}, {}
        VarlenAttention.__init__.__defaults__ = (attend,)
        note = At(1, lambda run: held.update({name: len(values) for name, values in run.weights().items()}))
        Trainer(config, callbacks=[note]).train()
        return {name.removeprefix("model.").split(".self")[0] for name in held if held[name] and "mlp" not in name}

    first, last = ({name for name in names if "layernorm" not in name} for names in on_ranks(2, work))
    assert first == {"embed_tokens.weight", "layers.0", "layers.1", "norm.weight"}
    assert last == {"layers.2", "layers.3", "norm.weight", "lm_head.weight"}
    assert "slower without the variable-length attention" in log_of(config)


def test_the_cuts_make_up_for_the_head_and_for_dearer_blocks():
    assert balanced_cuts([1] * 32, 0, 4) == (8, 8, 8, 8)
    assert balanced_cuts([1] * 32, 4, 4) == (9, 9, 9, 5)
    assert balanced_cuts([3, 3, 1, 1, 1, 1, 1], 1, 2) == (2, 5)
    assert balanced_cuts([1] * 4, 100, 4) == (1, 1, 1, 1)
    assert Layout(ParallelDims(4, pipeline=4), cuts=(1,) * 8).bubble(12) == 1 / 8
