"""A lab's own losses, optimizers and callbacks, which tests name in their configs."""

import time

import torch
import torch.nn.functional as F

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
