"""A user's own torch module, in each way that it may be called and may answer."""

import json
import runpy
import sys
import textwrap

import pytest
import torch
import torch.nn.functional as F
from bases import IDS, load_strictly, logits_of, save_base
from runs import ROOT, ZERO3, assert_close, assert_same_run, train
from safetensors.torch import load_model
from torch import nn
from transformers.modeling_outputs import CausalLMOutput

from framework import load_config
from framework.system.errors import UserError

EXAMPLE = ROOT / "examples/gpt.py"


class Bigrams(nn.Module):
    def __init__(self, vocab_size=100):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(vocab_size, 7), nn.Linear(7, vocab_size, bias=False)
        self.head.weight = self.embedding.weight

    def logits(self, ids):
        return self.head(self.embedding(ids).tanh())

    def loss(self, ids, targets, **settings):
        return F.cross_entropy(self.logits(ids).transpose(1, 2), targets, **settings)


def as_transformers(self, ids, labels=None):
    """Labels are not shifted yet."""
    return CausalLMOutput(None if labels is None else self.loss(ids[:, :-1], labels[:, 1:]), self.logits(ids))


def last_without_targets(self, ids, targets=None):
    return (self.logits(ids[:, -1:]), None) if targets is None else (self.logits(ids), self.loss(ids, targets))


FORMS = {
    "logits": lambda self, ids: self.logits(ids),
    "logits and None": lambda self, ids: (self.logits(ids), None),
    "an output": lambda self, ids, attention_mask=None: CausalLMOutput(logits=self.logits(ids)),
    "a dict": lambda self, ids: {"logits": self.logits(ids)},
    "targets, logits": lambda self, ids, targets: self.logits(ids),
    "targets, logits and loss": lambda self, ids, following: (self.logits(ids), self.loss(ids, following)),
    "targets, loss and logits": lambda self, ids, y=None: (self.loss(ids, y), self.logits(ids)),
    "targets, an output": lambda self, ids, targets: CausalLMOutput(self.loss(ids, targets), self.logits(ids)),
    "targets, a summed loss": lambda self, ids, targets: (self.logits(ids), self.loss(ids, targets, reduction="sum")),
    "targets, 0 ignored": lambda self, ids, targets: (self.logits(ids), self.loss(ids, targets, ignore_index=0)),
    "only the last position without targets": last_without_targets,
    "labels as transformers takes them": as_transformers,
}
LABELS = IDS.masked_fill(torch.arange(20) < torch.tensor([[3], [15]]), -100)
ITEMS = [{"input_ids": ids, "labels": labels} for ids, labels in zip(IDS, LABELS, strict=True)]
WHOLE_BATCH = ["tokenizer.train=null", "train.global_batch_size=2", "train.duration=3", "train.micro_batch_size=1"]
WHOLE_BATCH += ["schedule={name: constant, warmup: 0}"]


def module_with(forward, **sizes):
    return type("Own", (Bigrams,), {"forward": forward})(**sizes)


def plain_loop(extra=lambda model: 0):
    model, rows = Bigrams(), []
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, (0.9, 0.95), weight_decay=0.1)
    for step in range(1, 4):
        loss = model.loss(IDS[:, :-1], LABELS[:, 1:]) + extra(model)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        rows.append({"step": step, "train/loss": loss.item(), "train/grad_norm": norm.item()})
    return rows, model


@pytest.mark.parametrize("form", FORMS)
def test_each_form_trains_as_a_plain_loop_does_and_its_export_loads(tiny, form):
    expected, reference = plain_loop()
    assert_close(train(config := tiny("run", *WHOLE_BATCH), model=module_with(FORMS[form]), train_data=ITEMS), expected)
    load_model(exported := Bigrams(), config.run.dir / "final/model.safetensors")
    torch.testing.assert_close(exported.state_dict(), reference.state_dict())


def test_a_term_that_the_module_adds_to_its_loss_is_trained_on(tiny):
    def penalty(model):
        return model.embedding.weight.square().mean()

    module = module_with(lambda self, ids, targets: (self.logits(ids), self.loss(ids, targets) + penalty(self)))
    assert_close(train(tiny("run", *WHOLE_BATCH), model=module, train_data=ITEMS), plain_loop(penalty)[0])


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, ids: self.logits(ids[:, -1:]), "a row for every position"),
        (lambda self, ids: self.logits(ids)[:, -1], "a row for every position"),
        (lambda self, ids, targets: self.loss(ids, targets), "must return logits"),
    ],
)
def test_a_module_without_logits_for_every_position_is_refused(tiny, forward, message):
    with pytest.raises(UserError, match=message):
        train(tiny("run", *WHOLE_BATCH), model=module_with(forward), train_data=ITEMS)


@pytest.mark.parametrize(
    ("rows", "override", "message"), [(9, "run.seed=0", "at most 9"), (100, "model.pad_vocab_to=64", "no multiple")]
)
def test_a_module_that_does_not_fit_the_vocabulary_is_refused(tiny, rows, override, message):
    with pytest.raises(UserError, match=message):
        train(tiny("run", override), model=module_with(FORMS["logits"], vocab_size=rows))


def test_gpt2_chat_on_the_example_module_is_gpt2_chat_on_transformers(tmp_path, corpus):
    base = save_base(tmp_path / "base", "gpt2", resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    small = [f"data.sources.0.path={corpus}", "data.seq_len=64", "data.isolate_documents=false", "log.every=1"]
    small += ["train={duration: 4, global_batch_size: 4}", "model.compile=false", "checkpoint.export_every=2"]
    small += ["eval.generation={max_new_tokens: 5}", f"tokenizer.pretrained={base}"]
    factory = [f"model.factory={EXAMPLE}:GPT.from_pretrained", f"model.factory_args.name={base}"]
    stock = load_config("gpt2-chat", [*small, f"run.dir={tmp_path / 'stock'}", f"model.pretrained={base}"])
    own = load_config("gpt2-chat", [*small, f"run.dir={tmp_path / 'own'}", *factory, ZERO3])
    assert_close(train(own, 2), train(stock))
    for export in ("exports/step-00000002", "final"):
        found, expected = (logits_of(load_strictly(run.run.dir / export)) for run in (own, stock))
        torch.testing.assert_close(found, expected)
    reloaded = runpy.run_path(EXAMPLE)["GPT"].from_pretrained(own.run.dir / "final")
    torch.testing.assert_close(reloaded(IDS, IDS)[0], expected)

    def samples(run):
        events = map(json.loads, (run.run.dir / "events.jsonl").read_text().splitlines())
        return [event["text"] for event in events if event["event"] == "sample"]

    assert samples(own) == samples(stock) != []


def test_zero3_trains_blocks_that_follow_a_frozen_layer_or_are_called_by_keyword(tiny):
    def module():
        def forward(self, ids):
            hidden = self.blocks[0](self.embedding(ids))
            return self.head(self.blocks[1](input=hidden))

        model = module_with(forward)
        model.embedding.requires_grad_(False)
        model.blocks = nn.ModuleList(nn.Sequential(nn.Linear(7, 7), nn.Tanh()) for _ in range(2))
        return model

    expected = train(tiny("alone", *WHOLE_BATCH), model=module(), train_data=ITEMS)
    assert_close(train(tiny("zero", *WHOLE_BATCH, ZERO3), 2, model=module(), train_data=ITEMS), expected)


def test_a_fresh_module_is_seeded_sized_and_resumed_bit_for_bit(tiny):
    settings = [f"model.factory={EXAMPLE}:GPT", "model.factory_args={width: 18, layers: 2, heads: 3}"]
    settings += ["model.pad_vocab_to=16", "model.gradient_checkpointing=true"]
    train(whole := tiny("whole", *settings))
    train(tiny("broken", *settings, "run.stop_after_step=3"))
    train(resumed := tiny("broken", *settings))
    assert_same_run(whole, resumed)
    exported = load_strictly(resumed.run.dir / "final").config
    assert (exported.vocab_size, exported.n_positions) == (32, 24)


def test_a_save_pretrained_that_draws_random_numbers_leaves_dropout_alone(tiny):
    """As one does that builds a transformers model to copy its weights into."""

    class Saving(Bigrams):
        def forward(self, ids):
            return F.dropout(self.logits(ids), training=self.training)

        def save_pretrained(self, folder):
            for _ in range(20_000):
                torch.rand(100)

    settings = ["train.duration=40", "checkpoint.background=false"]
    train(exporting := tiny("exporting", *settings, "checkpoint.export_every=10"), model=Saving())
    train(plain := tiny("plain", *settings), model=Saving())
    assert_same_run(exporting, plain)


def test_a_factory_file_may_share_its_name_with_another_module(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "sizes_beside.py").write_text("WIDTH = 5\n")
    (tmp_path / "json.py").write_text(
        "from sizes_beside import WIDTH\nfrom torch import nn\n"
        "def build(vocab_size):\n"
        "    return nn.Sequential(nn.Embedding(vocab_size, WIDTH), nn.Linear(WIDTH, vocab_size))\n"
    )
    assert len(train(tiny("run", f"model.factory={tmp_path}/json.py:build", "train.duration=2"))) == 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.factory=gpt"], "package.module:function"),
        (["model.factory=missing.py:build"], "does not exist"),
        (["model.factory=no_such_package.gpt:build"], "cannot import"),
        ([f"model.factory={EXAMPLE}:build"], "cannot find"),
        ([f"model.factory={EXAMPLE}:F"], "not a function or a class"),
        ([f"model.factory={EXAMPLE}:GPT", "model.factory_args.depth=2"], "model.factory_args.*depth"),
        (["model.factory=os:getcwd"], "returned str"),
    ],
)
def test_a_mistaken_factory_is_explained(tiny, overrides, message):
    with pytest.raises(UserError, match=message):
        train(tiny("run", *overrides))


NANOGPT = """
from dataclasses import dataclass

from commands import Bigram

@dataclass
class GPTConfig:
    vocab_size: int = 0
    block_size: int = 0
    n_embd: int = 8

class GPT(Bigram):
    def __init__(self, config):
        super().__init__(config.vocab_size, config.n_embd)
"""


@pytest.mark.parametrize("arguments", ["{}", "{n_embd: 4}", "{config: {n_embd: 4}}"])
def test_a_class_that_takes_a_config_object_is_shown_a_builder_that_works(tiny, tmp_path, arguments):
    (file := tmp_path / "model.py").write_text(NANOGPT)
    with pytest.raises(UserError, match="GPT takes a config object") as refused:
        train(tiny("run", f"model.factory={file}:GPT", f"model.factory_args={arguments}"))
    file.write_text(NANOGPT + textwrap.dedent(str(refused.value).split("\n\n")[1]))
    assert (
        len(train(tiny("run", f"model.factory={file}:build", "model.factory_args.n_embd=4", "train.duration=1"))) == 1
    )
