"""Joining the linear layers that read one input, such as Q, K and V, into one larger matmul.

This rewrites the traced graph and not the model. So names, exports, adapters and Muon still see separate matrices.
"""

import operator
from collections import defaultdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx


def join_linears(graph: fx.Graph) -> None:
    siblings: dict[Any, list[fx.Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.target is F.linear and not node.kwargs:
            (values, weight), bias = node.args[:2], next(iter(node.args[2:]), None)
            if all(part is None or part.op == "placeholder" for part in (weight, bias)):
                example = weight.meta["example_value"]
                siblings[values, example.dtype, example.requires_grad, bias is None].append(node)
    for (values, _, _, unbiased), nodes in siblings.items():
        if len(nodes) > 1 and not any(map(_is_written_to, (values, *nodes))):
            _join(graph, values, nodes, unbiased)


def _is_written_to(node: fx.Node) -> bool:
    return node.meta["example_value"]._version > 0


def _join(graph: fx.Graph, values: fx.Node, nodes: list[Any], unbiased: bool) -> None:
    sizes = [len(node.args[1].meta["example_value"]) for node in nodes]
    with graph.inserting_before(nodes[0]):
        stacked = [graph.call_function(torch.cat, ([n.args[at] for n in nodes],)) for at in (1, 2)[: 2 - unbiased]]
        parts = graph.call_function(torch.split, (graph.call_function(F.linear, (values, *stacked)), sizes, -1))
        for index, node in enumerate(nodes):
            # The model may view its result in any way. The compiler makes no copy where none is needed.
            part = graph.call_method("contiguous", (graph.call_function(operator.getitem, (parts, index)),))
            node.replace_all_uses_with(part)
    for node in nodes:
        graph.erase_node(node)
