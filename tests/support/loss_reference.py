"""Models with a loss of their own, and a plain torch loop that trains on any loss."""

import copy

import torch
from bases import IDS, SIZES
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

LABELS = IDS.masked_fill(torch.arange(20) < torch.tensor([[3], [15]]), -100)
ITEMS = [{"input_ids": ids, "labels": labels} for ids, labels in zip(IDS, LABELS, strict=True)]
WHOLE_BATCH = ["tokenizer.train=null", "train={global_batch_size: 2, duration: 3}", "optimizer.weight_decay=0"]
WHOLE_BATCH += ["schedule={name: constant, warmup: 0}"]


def plain_loop(model, loss_of):
    model, rows = copy.deepcopy(model).train(), []
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, (0.9, 0.95), weight_decay=0)
    for step in range(1, 4):
        (loss := loss_of(model)).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        rows.append({"step": step, "train/loss": loss.item(), "train/grad_norm": norm.item()})
    return rows


def llama(forward):
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=100, initializer_range=0.1, **SIZES["llama"])
    model = type("Own", (LlamaForCausalLM,), {"forward": forward})(config)
    model.register_buffer("start", model.lm_head.weight.detach().clone())
    return model


class Bigrams(nn.Module):
    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head, self.loss = nn.Embedding(100, 7), nn.Linear(7, 100), loss
        self.register_buffer("start", self.embedding.weight.detach().clone())

    def forward(self, ids, targets):
        logits = self.head(self.embedding(ids))
        return logits, self.loss(self, logits.flatten(0, 1), targets.flatten())
