"""Linear layers that read one input share a matmul."""

import pytest
import torch
import torch.nn.functional as F
from tiny_families import built

from framework.model.fusion import join_linears


def joined(function, linears):
    def backend(module, _inputs):
        join_linears(module.graph)
        module.recompile()
        linears.append(sum(node.target is F.linear for node in module.graph.nodes))
        return module

    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True)


@pytest.mark.parametrize(("name", "expected"), [("llama", 4), ("phi", 3)])
def test_a_block_keeps_its_loss_and_gradients_with_fewer_matmuls(tiny, name, expected):
    model, ids, linears = built(tiny, name), torch.arange(24).view(2, 12), []
    results = []
    for _ in range(2):
        loss = model(ids, labels=ids, use_cache=False).loss
        results.append((loss, torch.autograd.grad(loss, list(model.parameters()))))
        for block in model.model.layers:
            block.forward = joined(block.forward, linears)
    assert set(linears) == {expected}
    torch.testing.assert_close(*results)


def test_an_input_that_changes_between_two_layers_keeps_them_apart():
    def function(values, one, other):
        values = values.clone()
        first = F.linear(values, one)
        return first, F.linear(values.mul_(2), other), F.linear(values, other)

    inputs, linears = torch.randn(3, 4, 4).unbind(), []
    torch.testing.assert_close(joined(function, linears)(*inputs), function(*inputs))
    assert linears == [3]
