"""A model factory that lets a test pause a job at a chosen step, through files in the run's folder."""

import os
import signal
import time
from pathlib import Path

import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM


def build(vocab_size, folder):
    sizes = {"hidden_size": 18, "head_dim": 6, "intermediate_size": 37, "num_attention_heads": 3}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=vocab_size, num_hidden_layers=2, initializer_range=0.1, **sizes))
    model.model.norm.register_forward_pre_hook(
        lambda module, _: _follow_instructions(Path(folder)) if module.training else None
    )
    return model


def _follow_instructions(folder):
    rank, hold, metrics = dist.get_rank() if dist.is_initialized() else 0, folder / "hold", folder / "metrics.jsonl"
    (folder / f"pid-{rank}").write_text(str(os.getpid()))
    if (folder / f"fail-{rank}").exists():
        raise ZeroDivisionError(f"the model broke on rank {rank}")
    if rank == 0 and hold.exists() and metrics.exists() and metrics.read_text().count("\n") == int(hold.read_text()):
        _wait(folder)


def _wait(folder):
    """Wait until the job is told to stop, or the test removes the file `hold`."""
    signals = []
    original = signal.signal(signal.SIGTERM, lambda *arguments: signals.append(original(*arguments)))
    (folder / "held").touch()
    while (folder / "hold").exists() and not (signals or (folder / "STOP").exists()):
        time.sleep(0.1)
    signal.signal(signal.SIGTERM, original)
