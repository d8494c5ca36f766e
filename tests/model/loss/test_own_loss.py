"""A loss that a model computes itself is trained on, with the right targets."""

import families
import pytest
import torch
import torch.nn.functional as F
from bases import IDS, SIZES, small_tokenizer
from loss_reference import ITEMS, LABELS, WHOLE_BATCH, Bigrams, llama, plain_loop
from runs import assert_close, log_of, train
from transformers import (
    CONFIG_MAPPING,
    AutoModelForCausalLM,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaForCausalLM,
)

from framework import UserError


def with_loss(change):
    def forward(self, input_ids=None, labels=None, **settings):
        output = LlamaForCausalLM.forward(self, input_ids, labels=labels, **settings)
        if labels is not None:
            output.loss = change(self, output, labels)
        return output

    return forward


def distilled(self, output, labels):
    """Towards a teacher that finds all tokens alike."""
    divergence = -output.logits[:, :-1].log_softmax(-1).mean(-1)[labels[:, 1:] != -100].mean()
    return 0.3 * output.loss + 0.7 * divergence


def drift(self, output, labels):
    return output.loss + 50 * (self.lm_head.weight - self.start).square().sum()


def after_a_while(self, output, labels):
    """Not even the autograd graph shows this one at the start."""
    moved = not torch.equal(self.lm_head.weight, self.start)
    return output.loss + output.logits.square().mean() if moved else output.loss


@pytest.mark.parametrize("change", [distilled, drift, after_a_while, lambda self, output, labels: 0 * output.loss])
def test_a_subclass_trains_on_its_own_loss_with_the_right_targets(tiny, change):
    model = llama(with_loss(change))
    expected = plain_loop(model, lambda model: model(IDS, labels=LABELS).loss)
    assert_close(train(tiny("run", *WHOLE_BATCH), model=model, train_data=ITEMS), expected)


def test_an_own_loss_is_the_same_on_two_ranks_of_which_one_has_no_target(tiny):
    labels = torch.stack([LABELS[0], torch.full((20,), -100)])
    items = [{"input_ids": ids, "labels": row} for ids, row in zip(IDS, labels, strict=True)]
    expected = plain_loop(llama(with_loss(distilled)), lambda model: model(IDS, labels=labels).loss)
    assert_close(train(tiny("run", *WHOLE_BATCH), 2, model=llama(with_loss(distilled)), train_data=items), expected)


def test_an_own_loss_on_packed_examples_that_fill_the_context_is_the_cross_entropy_of_their_targets(tiny, tmp_path):
    (tmp_path / "pairs.jsonl").write_text(
        "".join(f'{{"q": "{n} and {n}", "a": "{"x" * (n % 23)}y"}}\n' for n in range(60))
    )
    source = f"data.sources=[{{path: {tmp_path}/pairs.jsonl, prompt: q, completion: a}}]", "train.duration=3"

    class Same(GPT2LMHeadModel):
        def forward(self, *arguments, **settings):
            return super().forward(*arguments, **settings)

    def trained(name, kind):
        torch.manual_seed(0)
        sizes = SIZES["gpt2"] | {"n_positions": 24, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
        return train(tiny(name, *source), model=kind(GPT2Config(vocab_size=100, **sizes)), tokenizer=small_tokenizer())

    assert_close(trained("own", Same), trained("stock", GPT2LMHeadModel))
    assert "the model's own loss" in log_of(tiny("own")) and "documents isolated" in log_of(tiny("own"))


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("gpt_neo", {"max_position_embeddings": 19}),
        ("mpt", {"max_seq_len": 19}),
        ("phi3", {"original_max_position_embeddings": 19, "max_position_embeddings": 76}),
    ],
)
def test_a_subclass_whose_rows_have_no_room_for_the_last_token_still_learns_it(tiny, kind, keys):
    keys = families.small(CONFIG_MAPPING[kind]) | {"vocab_size": 100, "initializer_range": 0.2} | keys
    if kind == "phi3":
        half = keys["hidden_size"] // keys["num_attention_heads"] // 2
        keys["rope_parameters"] = {"rope_type": "longrope", "short_factor": [1.0] * half, "long_factor": [9.0] * half}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(CONFIG_MAPPING[kind](**keys))
    expected = plain_loop(model, lambda model: F.cross_entropy(model(IDS[:, :-1]).logits.mT, LABELS[:, 1:]))
    model.register_forward_hook(lambda *_: None)
    assert_close(train(config := tiny("run", *WHOLE_BATCH, "data.seq_len=19"), model=model, train_data=ITEMS), expected)
    assert "the model's own loss" in log_of(config)


def test_a_subclasss_loss_function_is_trained_on_even_if_it_adds_nothing_at_the_start(tiny):
    class Own(LlamaForCausalLM):
        def loss_function(self, logits, labels, **settings):
            plain = F.cross_entropy(logits[:, :-1].mT, labels[:, 1:])
            return plain + 50 * (self.lm_head.weight - self.start).square().sum()

    (model := llama(LlamaForCausalLM.forward)).__class__ = Own
    expected = plain_loop(model, lambda model: model(IDS, labels=LABELS).loss)
    assert_close(train(tiny("run", *WHOLE_BATCH), model=model, train_data=ITEMS), expected)


@pytest.mark.parametrize("always", [False, True])
def test_a_fused_loss_that_returns_no_logits_is_trained_on(tiny, always):
    def fused(self, output, labels):
        loss = distilled(self, output, labels)
        output.logits = output["logits"] = None if always or self.training else output.logits
        return loss

    model = llama(with_loss(fused))
    expected = plain_loop(model, lambda model: model(IDS, labels=LABELS).loss)
    assert_close(train(tiny("run", *WHOLE_BATCH), model=model, train_data=ITEMS), expected)
    with pytest.raises(UserError, match=r"train\.z_loss needs the logits"):
        train(tiny("other", *WHOLE_BATCH, "train.z_loss=0.1"), model=model, train_data=ITEMS)


def by_hand(logits, targets):
    return -logits.log_softmax(-1).gather(1, targets[:, None]).mean()


def penalty(module):
    return 50 * (module.embedding.weight - module.start).square().sum()


@pytest.mark.parametrize(
    ("loss", "reference"),
    [
        (lambda self, x, y: F.cross_entropy(x, y) + penalty(self), None),
        (lambda self, x, y: F.cross_entropy(x, y, label_smoothing=0.3), None),
        (
            lambda self, x, y: 0.5 * F.cross_entropy(x, y, ignore_index=-1),
            lambda self, x, y: 0.5 * F.cross_entropy(x, y),
        ),
        (lambda self, x, y: F.cross_entropy(x, y, reduction="none").mean(), lambda self, x, y: F.cross_entropy(x, y)),
        (lambda self, x, y: 0.5 * F.cross_entropy(x, y, reduction="sum") / (y >= 0).sum(), None),
        (lambda self, x, y: by_hand(x, y) + penalty(self), lambda self, x, y: F.cross_entropy(x, y) + penalty(self)),
    ],
)
def test_a_module_trains_on_its_own_loss_whatever_label_it_ignores(tiny, loss, reference):
    expected = plain_loop(Bigrams(reference or loss), lambda model: model(IDS[:, :-1], LABELS[:, 1:])[1])
    assert_close(train(tiny("run", *WHOLE_BATCH), model=Bigrams(loss), train_data=ITEMS), expected)


def test_a_modules_loss_that_cannot_be_masked_trains_on_whole_rows_and_is_refused_on_others(tiny):
    model = Bigrams(lambda self, x, y: 0.5 * by_hand(x, y))
    expected = plain_loop(model, lambda model: model(IDS[:, :-1], IDS[:, 1:])[1])
    rows = [{"input_ids": ids} for ids in IDS]
    assert_close(train(tiny("whole", *WHOLE_BATCH, "data.seq_len=19"), model=model, train_data=rows), expected)
    with pytest.raises(UserError, match="would train on padding and prompts"):
        train(tiny("run", *WHOLE_BATCH), model=model, train_data=ITEMS)


class WithoutTargets(Bigrams):
    def forward(self, ids):
        logits = self.head(self.embedding(ids))
        return logits, F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()) + penalty(self)


class ByKeyword(Bigrams):
    def forward(self, ids, attention_mask=None, labels=None):
        logits = self.head(self.embedding(ids))
        return logits if labels is None else (logits, F.cross_entropy(logits[:, :-1].mT, labels[:, 1:]) + penalty(self))


class OnlyInTraining(Bigrams):
    def forward(self, ids, targets):
        logits = self.head(self.embedding(ids))
        return (logits, F.cross_entropy(logits.mT, targets) + penalty(self)) if self.training else logits


@pytest.mark.parametrize("seq_len", [19, 24])
@pytest.mark.parametrize("kind", [WithoutTargets, ByKeyword, OnlyInTraining])
def test_a_modules_term_is_trained_on_however_it_takes_its_targets(tiny, kind, seq_len):
    reference = Bigrams(lambda self, x, y: F.cross_entropy(x, y) + penalty(self))
    expected = plain_loop(reference, lambda model: model(IDS[:, :-1], LABELS[:, 1:])[1])
    config = tiny("run", *WHOLE_BATCH, f"data.seq_len={seq_len}")
    assert_close(train(config, model=kind(None), train_data=ITEMS), expected)


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        (lambda logits, term: {"logits": logits, "aux_loss": term}, "aux_loss would not be trained on"),
        (lambda logits, term: (logits, term), "hardly depends on the targets"),
    ],
)
def test_a_module_that_returns_a_term_without_the_cross_entropy_is_refused(tiny, result, cause):
    class Partial(Bigrams):
        def forward(self, ids):
            return result(logits := self.head(self.embedding(ids)), 1 + 0 * logits.sum())

    rows = [{"input_ids": ids} for ids in IDS]
    with pytest.raises(UserError, match=cause):
        train(tiny("run", *WHOLE_BATCH, "data.seq_len=19"), model=Partial(None), train_data=rows)


def test_a_loss_without_a_gradient_is_refused(tiny):
    model = Bigrams(lambda self, x, y: F.cross_entropy(x, y).detach())
    with pytest.raises(UserError, match="has no gradient"):
        train(tiny("run", *WHOLE_BATCH), model=model, train_data=ITEMS)
