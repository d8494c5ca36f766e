"""What variable-length attention is asked for. A plain reference stands in for its kernel, which needs a GPU."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from ranks import on_ranks
from runs import assert_close, log_of, metrics, train
from tiny_families import GROUPED, family
from transformers import AttentionInterface

from framework import Callback, Trainer
from framework.checkpoint.manifest import Checkpoint
from framework.model.kernels import attention


@pytest.fixture
def windows(monkeypatch):
    """The windows that the kernel has been given."""
    seen = set()

    def varlen_attn(query, key, value, bounds, _bounds, longest, _longest, *, scale, window_size, **_):
        seen.update([window_size] if longest != 200 else [])  # Those are of the check at the start.
        assert query.shape[-1] == value.shape[-1] and query.shape[-1] % 8 == 0 and bounds.diff().max() <= longest
        before, after = (longest if size < 0 else size for size in window_size)
        parts = []
        for start, stop in pairwise(dict.fromkeys(bounds.tolist())):
            mask = torch.ones(stop - start, stop - start, dtype=torch.bool).tril(after).triu(-before)
            heads = (part[start:stop].transpose(0, 1) for part in (query, key, value))
            parts.append(F.scaled_dot_product_attention(*heads, mask, scale=scale, enable_gqa=True).transpose(0, 1))
        return torch.cat(parts)

    monkeypatch.setattr(attention, "varlen_attn", varlen_attn)
    monkeypatch.setattr(attention.VarlenAttention, "devices", {"cpu"})
    return seen


MIXED = "sliding_window: 7, layer_types: [sliding_attention, full_attention]"
CHUNKED = "attention_chunk_size: 7, no_rope_layers: [1, 0], moe_layers: [], intermediate_size_mlp: 24"
LATENT = "kv_lora_rank: 8, q_lora_rank: 8, qk_rope_head_dim: 4, qk_nope_head_dim: 8, v_head_dim: 4"
SMALL = "hidden_size: 16, intermediate_size: 24, num_hidden_layers: 2, num_attention_heads: 2, num_key_value_heads: 2"


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (["model.cuda_graphs=true", "model.gradient_checkpointing=true"], {(-1, 0)}),
        ([family("mistral")], {(4, 0)}),
        ([family("gpt_neox")], {(-1, 0)}),
        ([f"model.config={{model_type: gemma3_text, {GROUPED}, {MIXED}}}"], {(6, 0), (-1, 0)}),
        ([f"model.config={{model_type: llama4_text, {GROUPED}, {CHUNKED}}}"], {(-1, 0)}),
        ([f"model.config={{model_type: deepseek_v3, {SMALL}, {LATENT}}}"], {(-1, 0)}),
    ],
)
def test_it_trains_as_a_mask_does(tiny, windows, model, expected):
    common = [*model, "train.duration=3", "data.seq_len=64"]
    rows = train(config := tiny("varlen", *common))
    assert "variable-length attention" in log_of(config) and windows == expected
    assert_close(rows, train(tiny("masked", *common, "model.attention=sdpa")))


@pytest.mark.parametrize("flaw", ["not causal", "no gradient"])
def test_a_wrong_kernel_is_not_used(tiny, windows, monkeypatch, flaw):
    right = attention.varlen_attn
    wrong = {
        "not causal": lambda *parts, **named: right(*parts, **named | {"window_size": (-1, -1)}),
        "no gradient": lambda query, *parts, **named: right(query.detach() + 0 * query, *parts, **named),
    }
    monkeypatch.setattr(attention, "varlen_attn", wrong[flaw])
    rows = train(config := tiny("wrong", "train.duration=2"))
    assert "gives other results than the plain computation" in log_of(config)
    assert_close(rows, train(tiny("masked", "train.duration=2", "model.attention=sdpa")))


def test_a_model_whose_mask_has_more_to_it_keeps_the_mask(tiny, windows, monkeypatch):
    monkeypatch.setattr(attention, "Documents", type("Documents", (attention.Documents,), {"window": None}))
    train(config := tiny("run", family("mistral"), "model.config.sliding_window=2", "train.duration=1"))
    assert Checkpoint.find(config.run.dir).manifest.plan.kernels == ("chunked loss",)


def test_a_device_without_the_kernel_keeps_the_mask(tiny, monkeypatch):
    monkeypatch.setattr(attention.VarlenAttention, "devices", {"cpu"})
    train(config := tiny("run", "train.duration=1"))
    assert "variable-length attention, which fails here" in log_of(config) and "documents isolated" in log_of(config)


def test_split_rows_use_it_on_the_whole_rows_bounds(tiny, windows):
    common = [
        "model.config=null",
        f"model.config={{model_type: mistral, {GROUPED}, sliding_window: 5}}",
        "train.duration=3",
    ]
    config, kernel = tiny("split", *common, "parallel.sequence=2"), attention.varlen_attn

    def work():
        attention.varlen_attn, attention.VarlenAttention.devices = kernel, {"cpu"}
        Trainer(config).train()

    on_ranks(2, work)
    assert "variable-length attention" in log_of(config)
    assert_close(metrics(config), train(tiny("masked", *common, "model.attention=sdpa")))


def test_split_rows_give_flash_attention_one_long_row(tiny):
    """A plain reference stands in for flash attention, which would otherwise be handed rows out of order."""
    common = [family("gpt_neox"), "train.duration=3"]
    config = tiny("split", *common, "parallel.sequence=2")

    def flash(_module, query, key, value, _mask, *, cu_seq_lens_q=None, scaling=None, **_):
        places = torch.arange(query.shape[2])
        assert cu_seq_lens_q is None or len(query) == 1
        document = places * 0 if cu_seq_lens_q is None else torch.bucketize(places, cu_seq_lens_q, right=True)
        mask = (document[:, None] == document).tril()
        return F.scaled_dot_product_attention(query, key, value, mask, scale=scaling).transpose(1, 2), None

    class UseFlash(Callback):
        def on_start(self, run):
            AttentionInterface.register("flash_stand_in", flash)
            run.model.config._attn_implementation = "flash_stand_in"

    assert_close(train(config, 2, callbacks=[UseFlash()]), train(tiny("masked", *common)))
