"""Fitting a pretrained model's embedding to a tokenizer that has grown."""

import copy

import pytest
import torch
from bases import load_strictly, logits_of, pretrained, save_base, small_tokenizer
from runs import ZERO3, assert_close, assert_same_run, train
from transformers import AutoConfig, AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

from framework import UserError
from framework.model.building.builder import ModelBuilder
from framework.model.building.placement import Placement
from framework.model.building.pretrained import resize
from framework.model.tokenizer import build_tokenizer

FIM = "data.fim={rate: 0.9}"


def built(config, given=None, dtype=torch.float32):
    return ModelBuilder(config, build_tokenizer(config), given).build(Placement(dtype))


def matrices(model):
    return [module.weight.detach() for module in (model.get_input_embeddings(), model.get_output_embeddings())]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("has_tokenizer", [True, False])
def test_four_tokens_take_spare_rows_and_are_drawn_distinct(tiny, tmp_path, dtype, has_tokenizer):
    base = save_base(tmp_path / "base", rows=128, tokenizer=has_tokenizer)
    small_tokenizer().save_pretrained(tmp_path / "tokenizer")
    model = built(tiny("run", *pretrained(base), f"tokenizer.pretrained={tmp_path / 'tokenizer'}", FIM), dtype=dtype)
    for old, new in zip(matrices(load_strictly(base)), matrices(model), strict=True):
        assert len(new) == 128
        assert torch.equal(new[:100], old[:100].to(dtype))
        assert len(new[100:104].unique(dim=0)) == 4
        assert (new[100:104] - old[:100].mean(0)).abs().max() < 0.02 * old.std()


def test_new_rows_have_the_old_mean_and_a_hundred_thousandth_of_the_covariance(tiny, tmp_path):
    base = save_base(tmp_path / "base", tie_word_embeddings=True)
    model = load_strictly(base)
    old = model.lm_head.weight.data
    old.copy_(old @ torch.randn(18, 18) + torch.randn(18))  # Correlated, and off centre.
    model.save_pretrained(base)
    new = matrices(built(tiny("run", *pretrained(base), FIM, "model.pad_vocab_to=20000")))[0][100:].double()
    assert len(new) == 19900
    covariance = old.double().T.cov()
    assert (new.T.cov() / 1e-5 - covariance).norm() < 0.05 * covariance.norm()
    torch.testing.assert_close(new.mean(0), old.double().mean(0), atol=1e-4, rtol=0)


def test_a_tokenizer_with_its_own_sentinels_leaves_every_row_alone(tiny, tmp_path):
    base = save_base(tmp_path / "base", tokenizer=False)
    small_tokenizer(["<fim_prefix>", "<fim_middle>", "<fim_suffix>", "<fim_pad>"]).save_pretrained(tmp_path / "own")
    model = built(tiny("run", *pretrained(base), f"tokenizer.pretrained={tmp_path / 'own'}", FIM))
    torch.testing.assert_close(matrices(model), matrices(load_strictly(base)), rtol=0, atol=0)


def test_rows_that_a_user_has_added_are_kept(tiny, tmp_path):
    base, tokenizer = save_base(tmp_path / "base"), small_tokenizer()
    tokenizer.add_tokens(["mine"])
    model = load_strictly(base)
    model.resize_token_embeddings(101, mean_resizing=False)
    before = [matrix.clone() for matrix in matrices(model)]
    ModelBuilder(tiny("run", *pretrained(base)), tokenizer, model).build(Placement())
    torch.testing.assert_close(matrices(model), before, rtol=0, atol=0)


def test_another_tokenizer_must_be_asked_for_and_brings_its_special_ids(tiny, tmp_path):
    small_tokenizer(["<pad>"]).save_pretrained(tmp_path / "other")
    base = save_base(tmp_path / "base")
    other = *pretrained(base), f"tokenizer.pretrained={tmp_path / 'other'}", "train.duration=1"
    for settings in (other, [f"model.pretrained={base}"]):
        with pytest.raises(UserError, match="The tokenizer is not that of"):
            train(tiny("run", *settings))
    train(config := tiny("run", *other, "tokenizer.replace=true"))
    model = load_strictly(config.run.dir / "final")
    assert model.config.eos_token_id == model.generation_config.eos_token_id == 1


@pytest.mark.slow
def test_a_transformer_learns_infilling_alike_under_zero3_and_its_export_goes_on(tiny, tmp_path):
    settings = [*pretrained(save_base(tmp_path / "base", "gpt2", resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)), FIM]
    settings += ["data.fim.evaluate=middles", "eval.at_start=true", "model.pad_vocab_to=7"]
    expected = train(tiny("alone", *settings))
    assert expected[-1]["eval/loss"] < expected[0]["eval/loss"]
    assert_close(train(config := tiny("zero", *settings, ZERO3), 2), expected)
    exported = load_strictly(config.run.dir / "final")
    assert exported.lm_head.weight is exported.transformer.wte.weight
    assert exported.lm_head.weight.shape == (105, 18)
    again = built(tiny("again", *pretrained(config.run.dir / "final"), FIM))
    assert torch.equal(logits_of(again), logits_of(exported)), "trained sentinels are not drawn again"


def test_a_trial_of_a_model_before_it_is_passed_changes_nothing(tiny):
    """Its graph is still alive when the embedding grows, and its gradients are still there."""
    shape = GPT2Config(vocab_size=5, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    untouched = GPT2LMHeadModel(shape)
    tried, ids = copy.deepcopy(untouched), torch.tensor([[1, 2, 3]])
    output = tried(ids, labels=ids)
    output.loss.backward(retain_graph=True)
    configs = [tiny(name, "train.duration=2") for name in ("untouched", "tried")]
    for config, model in zip(configs, (untouched, tried), strict=True):
        train(config, model=model)
    assert_same_run(*configs)


def test_a_family_whose_initialisation_fails_on_new_embeddings_is_resized():
    sizes = {"vocab_size": 20, "hidden_size": 64, "num_heads": 2, "num_hidden_layers": 1}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("xlstm", **sizes))
    expected = [matrix.clone() for matrix in matrices(model)]
    resize(model, 24)
    assert [len(matrix) for matrix in matrices(model)] == [24, 24]
    torch.testing.assert_close([matrix[:20] for matrix in matrices(model)], expected, rtol=0, atol=0)
