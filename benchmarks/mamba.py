"""A Mamba-1 training step without CUDA kernels: our scan against those of transformers, on the same weights and batch.

python benchmarks/mamba.py [--layers 4 --width 128 --rows 8 --context 384]
"""

import argparse
import copy
import statistics
import time
from contextlib import nullcontext

import torch
from transformers import MambaConfig, MambaForCausalLM
from transformers.utils.import_utils import is_mambapy_available

from framework.model.kernels.scans import plain_scans


def measure(model: MambaForCausalLM, ids: torch.Tensor, steps: int) -> tuple[float, float, int, list[torch.Tensor]]:
    """The median wall and CPU seconds of a step, the bytes kept for the backward pass, and the first gradients."""
    kept: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(ids, labels=ids, use_cache=False)
    model(ids[:, :8], labels=ids[:, :8], use_cache=False).loss.backward()  # Warms up.
    optimizer, walls, cpus = torch.optim.AdamW(model.parameters(), fused=True), [], []
    gradients: list[torch.Tensor] = []
    for _ in range(steps):
        wall, cpu = time.perf_counter(), time.process_time()
        optimizer.zero_grad()
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        walls.append(time.perf_counter() - wall)
        cpus.append(time.process_time() - cpu)
        gradients = gradients or [parameter.grad for parameter in model.parameters()]
    return statistics.median(walls), statistics.median(cpus), sum(kept.values()), gradients


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"layers": 2, "width": 128, "rows": 4, "context": 384, "vocab": 2048, "steps": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    size = parser.parse_args()

    torch.manual_seed(0)
    stock = MambaForCausalLM(MambaConfig(vocab_size=size.vocab, hidden_size=size.width, num_hidden_layers=size.layers))
    ids = torch.randint(size.vocab, (size.rows, size.context))
    models = {"stock": stock, "ours": copy.deepcopy(stock)}
    if is_mambapy_available():
        models["mambapy"] = copy.deepcopy(stock)
        for block in models["mambapy"].backbone.layers:
            block.mixer.use_mambapy = True

    print(f"{vars(size)}, fp32, {torch.get_num_threads()} thread(s)")
    print(f"{'scan':8} {'wall s':>8} {'CPU s':>8} {'ratio':>7} {'kept MB':>8} {'gradient error':>15}")
    results = {}
    for name, model in models.items():
        with plain_scans(model) if name == "ours" else nullcontext():
            results[name] = measure(model, ids, size.steps)
    stock_wall, _, _, expected = results["stock"]
    for name, (wall, cpu, kept, gradients) in results.items():
        error = max((found - right).norm() / right.norm() for found, right in zip(gradients, expected, strict=True))
        print(f"{name:8} {wall:8.3f} {cpu:8.3f} {stock_wall / wall:7.1f} {kept / 1e6:8.0f} {error:15.1e}")


if __name__ == "__main__":
    main()
