"""What the examples of extensions must give, computed without them."""

import torch
from runs import saved_tensors
from transformers import AutoModelForCausalLM


def assert_is_the_average(run, decay):
    """The run must have kept a checkpoint of every step, from step 0 on."""
    first, *later = (saved_tensors(path) for path in sorted((run / "checkpoints").glob("step-*")))
    found = dict(AutoModelForCausalLM.from_pretrained(run / "average").named_parameters())
    expected = {name: first[f"weight/{name}"] for name in found}
    for tensors in later:
        expected = {name: decay * mean + (1 - decay) * tensors[f"weight/{name}"] for name, mean in expected.items()}
    assert len(later) == 8
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)
