"""An exponential moving average of the weights, which outlives a requeue. average.yaml names this callback."""

from transformers import AutoModelForCausalLM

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
            final, folder = run.config.run.dir / "final", run.config.run.dir / "average"
            model = AutoModelForCausalLM.from_pretrained(final)  # It has the frozen weights too.
            model.load_state_dict(weights, strict=False)
            model.save_pretrained(folder)
            run.tokenizer.save_pretrained(folder)
