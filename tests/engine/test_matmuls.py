"""A job on CPU takes oneDNN's matmuls where MKL's are slow, and only if they keep all of fp32."""

import pytest
import torch
from layouts import assert_follows
from runs import At, train
from tiny_families import family
from torch.overrides import TorchFunctionMode

from framework.engine import matmuls
from framework.engine.flat import FlatWeights


class RoundingWhenAllowed(TorchFunctionMode):
    """What a processor with AMX does."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.matmul and torch.get_float32_matmul_precision() == "medium":
            args = [each.bfloat16().float() for each in args]
        return function(*args, **(kwargs or {}))


def test_a_processor_that_would_round_keeps_exact_matmuls(monkeypatch):
    monkeypatch.setattr(matmuls, "_mkl_is_slow", lambda: True)
    with RoundingWhenAllowed(), matmuls.fast_matmuls(torch.device("cpu")):
        assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize("size", [100, 2**20 + 128])
def test_the_gradients_norm_keeps_the_small_squares(size):
    weight, draw = torch.nn.Parameter(torch.zeros(size)), torch.Generator().manual_seed(0)
    flat = FlatWeights(torch.optim.SGD([weight]), torch.device("cpu"))
    flat.gradients.log_normal_(0, 2, generator=draw)
    assert flat.gradient_norm().item() == pytest.approx(flat.gradients.double().norm().item(), rel=3e-7)


@pytest.mark.skipif(not matmuls._onednn_keeps_fp32(), reason="oneDNN would round on this processor")
@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_a_run_is_the_same_with_either_library_and_leaves_the_switch_as_it_was(tiny, monkeypatch, name):
    configs, seen = {}, []
    for is_slow in (False, True):
        monkeypatch.setattr(matmuls, "_mkl_is_slow", lambda is_slow=is_slow: is_slow)
        keys = [family(name), "model.config.hidden_size=64", "optimizer.name=muon", "optimizer.eps=1e-6"]
        configs[is_slow] = tiny(f"{is_slow}", *keys, "train.duration=3")
        train(configs[is_slow], callbacks=[At(1, lambda _: seen.append(torch.get_float32_matmul_precision()))])
    assert_follows(configs[True], configs[False])
    assert seen == ["highest", "medium"]
    assert torch.get_float32_matmul_precision() == "highest"
