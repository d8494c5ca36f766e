"""A lab's own losses, optimizers and callbacks, which tests name in their configs."""

import time

import torch
import torch.nn.functional as F
from transformers import LlamaConfig, LlamaForCausalLM

from framework import Callback


def weighted_loss(outputs, batch, penalty=0.01):
    losses = F.cross_entropy(outputs.logits.transpose(1, 2), batch["labels"], reduction="none")
    sizes = outputs.logits.square().mean(-1) * (batch["labels"] != -100)
    return {"weighted": (losses * batch["weight"][:, None]).sum(), "size": penalty * sizes.sum()}


def mean_loss(outputs, batch):
    return F.cross_entropy(outputs.logits.transpose(1, 2), batch["labels"])


def unsummed_loss(outputs, batch):
    return {"each": F.cross_entropy(outputs.logits.transpose(1, 2), batch["labels"], reduction="none")}


class Averaging(torch.optim.Optimizer):
    """It is elementwise. It counts in its groups, starts a moment at 1, and gives each weight new storage."""

    def __init__(self, params, lr, decay=0.9):
        super().__init__(params, {"lr": lr, "decay": decay, "weight_decay": 0.0})

    def step(self):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for p in group["params"]:
                squares = self.state[p].setdefault("squares", torch.ones_like(p))
                squares.lerp_(p.grad.square(), 1 - group["decay"])
                update = 10 * p.grad / squares.sqrt() / group["count"] ** 0.5 + group["weight_decay"] * p.data
                p.data = p.data - group["lr"] * update


class Forgetful(torch.optim.SGD):
    steps = 0

    def step(self):
        self.steps += 1
        for group in self.param_groups:
            group["lr"] /= self.steps
        super().step()


class Lars(torch.optim.SGD):
    """It takes flat tensors without complaint, and then computes something else."""

    @torch.no_grad()
    def step(self):
        for p in (p for group in self.param_groups for p in group["params"]):
            p.grad = p.grad * p.norm() / p.grad.norm()
        super().step()


def sparing_stacks(groups):
    """Only tensors of the model's own shapes show that it treats some differently."""
    parameters = [p for group in groups for p in group["params"]]
    return torch.optim.SGD([{"params": [p], "lr": 0.0 if 37 in p.shape else 0.1} for p in parameters])


class Projecting(torch.optim.SGD):
    def step(self):
        self.state[self.param_groups[0]["params"][0]]["projector"] = object()
        super().step()


def token_weighted_loss(outputs, batch):
    losses = F.cross_entropy(outputs.logits.transpose(1, 2), batch["labels"], reduction="none")
    return {"weighted": (losses * batch["weights"][:, 1:]).sum()}


class Positions(torch.nn.Module):
    def __init__(self, vocab_size, seq_len):
        super().__init__()
        self.tokens, self.places = torch.nn.Embedding(vocab_size, 8), torch.nn.Embedding(seq_len, 8)
        self.head = torch.nn.Linear(8, vocab_size)

    def forward(self, ids):
        return self.head(self.tokens(ids) + self.places.weight[: ids.shape[1]])


def small_llama(vocab_size, seq_len):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocab_size, max_position_embeddings=seq_len, **sizes))


class Hold(Callback):
    """It waits after a step until the job is told to stop."""

    def __init__(self, step):
        self.step = step

    def on_step(self, run):
        if run.step == self.step:
            (run.config.run.dir / "held").touch()
            while not (run.config.run.dir / "STOP").exists():
                time.sleep(0.1)


class Tally(Callback):
    def __init__(self, start=0):
        self.state = {"count": start, "losses": torch.zeros(0), 7: ("seven", None)}

    def on_step(self, run):
        self.state["count"] += 1
        self.state["losses"] = torch.cat([self.state["losses"], torch.tensor([run.metrics.get("train/loss", 0)])])
        self.state["own"] = torch.full((2, 2), run.rank, dtype=torch.bfloat16)
        run.log({"tally/count": self.state["count"], "tally/sum": self.state["losses"].sum()})

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state
