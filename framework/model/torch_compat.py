"""Faults in torch's compiler that have no public remedy."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def random_states_among_tensors() -> Iterator[None]:
    """Let a compiled block that communicates also recompute attention or dropout.

    Its forward graph hands the backward graph tensors, and then objects such as a device mesh. torch 2.13 and 2.14
    add the generators' states after those objects, and then take each for the other.
    """
    from torch._functorch import partitioners

    add_states = partitioners.functionalize_rng_ops

    def add_states_in_order(joint: Any, forward: Any, backward: Any, symbols: int) -> tuple[Any, Any]:
        outputs, inputs = list(forward.graph.output_node().args[0]), backward.graph.find_nodes(op="placeholder")
        forward, backward = add_states(joint, forward, backward, symbols)
        if objects := list(filter(getattr(partitioners, "is_opaque_node", lambda _: False), inputs)):
            for state in backward.graph.find_nodes(op="placeholder"):
                if state not in inputs:
                    objects[0].prepend(state)
            output, at = forward.graph.output_node(), len(outputs) - symbols - len(objects)
            output.args = ((*outputs[:at], *(each for each in output.args[0] if each not in outputs), *outputs[at:]),)
            forward.recompile(), backward.recompile()
        return forward, backward

    partitioners.functionalize_rng_ops = add_states_in_order  # type: ignore[assignment]
    try:
        yield
    finally:
        partitioners.functionalize_rng_ops = add_states
