"""An exponential moving average of the weights, which outlives a requeue. average.yaml names this callback."""

import shutil

from safetensors.torch import save_file

from framework import Callback


class Average(Callback):
    """Each rank averages its own part of the weights, so this costs no communication until the end."""

    def __init__(self, decay=0.99):
        self.decay, self.mean = decay, None

    def on_start(self, run):
        if self.mean is None:
            self.mean = run.weights().clone()

    def on_step(self, run):
        for name, weight in run.weights().items():
            self.mean[name].lerp_(weight, 1 - self.decay)

    def state_dict(self):
        return {"mean": self.mean}

    def load_state_dict(self, state):
        self.mean = state["mean"]

    def on_end(self, run):
        """Write RUN_DIR/average/, as a Hugging Face model."""
        if run.step < run.total_steps:
            return
        weights = {name: whole for name, whole in self.mean.gather() if run.rank == 0}
        if run.rank == 0:
            folder = shutil.copytree(
                run.config.run.dir / "final",
                run.config.run.dir / "average",
                ignore=shutil.ignore_patterns("model*.safetensors*", "training.json"),
                dirs_exist_ok=True,
            )
            save_file(weights, folder / "model.safetensors", {"format": "pt"})
