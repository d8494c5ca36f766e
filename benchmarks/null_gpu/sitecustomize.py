"""All that the null GPU must waive. Python imports this at the start of each process there, a job's ranks included.

A value that is read from the device is 0, or true, and NCCL delivers nothing. So most checks of values pass by
themselves. Each waiver here is for code that cannot go on with such a value.
"""

import os
import socket
from dataclasses import replace

import wrapt


def waives(module, name):
    """Once `module` is imported, call `waiver(original, self, *arguments)` in place of its function or method."""

    def register(waiver):
        def call(original, instance, arguments, named):
            return waiver(original, instance, *arguments, **named)

        wrapt.register_post_import_hook(lambda found: wrapt.wrap_function_wrapper(found, name, call), module)
        return waiver

    return register


@wrapt.when_imported("torch")
def _without_cudnn(torch):
    """cuDNN asks the real driver for its plans."""
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)


@wrapt.when_imported("torchao.float8.float8_utils")
def _without_exp2(module):
    """torch builds that kernel with NVRTC when it is first called, which needs the real driver."""
    module._round_scale_down_to_power_of_2 = lambda scale: 2 ** scale.log2().floor()


@waives("framework.model.building.builder", "ModelBuilder._fresh")
def _weights_are_not_drawn(_, builder, model):
    import torch

    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    return lambda _, names: [torch.empty(shapes[name]) for name in names]


@waives("framework.model.probes", "_check_causal")
def _models_are_causal(*_):
    pass


@waives("framework.model.probes", "_second_document_is_unmoved")
def _only_the_miniature_can_leak(probe, _, call, inputs):
    return inputs.device.type == "cuda" or probe(call, inputs)


@waives("framework.engine.split_check", "_fault")
def _a_split_model_that_runs_is_right(_, __, reference, layout, world):
    from framework.engine.split_check import _split_results

    _split_results(reference, layout, world.device)


def _summed_on_the_host(world, values):
    return [sum(each) for each in zip(*world.all_gather(values), strict=True)]


@waives("framework.distributed.world", "World.all_reduce_sum")
def _sums_are_repeated_on_the_host(all_reduce_sum, world, *values):
    numbers = [float(value) for value in values]
    all_reduce_sum(*numbers)
    return _summed_on_the_host(world, numbers)


@waives("framework.engine.base", "Engine.update")
def _counts_are_repeated_on_the_host(update, engine, passes, lr, counts=()):
    result = update(passes, lr, counts)
    own = [count * engine.config.dims.counts_rows for count in counts]
    return replace(result, counts=_summed_on_the_host(engine.world, own))


@waives("framework.model.parallel.experts", "Routes._read")
def _experts_have_even_loads(read, routes, counts):
    import numpy as np

    experts = len(read(counts)) // routes._group.size
    return np.tile((routes._shape.numel() + np.arange(experts)) // experts, routes._group.size)


@wrapt.when_imported("torch.distributed._symmetric_memory")
def _gpus_share_no_memory(module):
    """torch's fused collectives then fall back to NCCL's."""
    module._is_test_mode = True


@waives("framework.optim.muon", "Exchange._all_to_all")
def _muons_matrices_are_shared_evenly(all_to_all, exchange, sent, received_sizes, sent_sizes):
    import torch

    received, ranks = all_to_all(sent, received_sizes, sent_sizes), len(sent_sizes)
    if sent.is_floating_point():
        return received
    shares = [(rank, part.shape.numel() // ranks) for rank in range(ranks) for part in exchange._own]
    return torch.tensor([[1, rank * size, size] for rank, size in shares])


@waives("deepspeed.runtime.zero.partitioned_param_coordinator", "assert_ints_same_as_other_ranks")
def _zeros_ranks_agree(*_):
    pass


@waives("deepspeed.runtime.zero.stage_1_and_2", "DeepSpeedZeroOptimizer.has_overflow")
@waives("deepspeed.runtime.zero.stage3", "DeepSpeedZeroOptimizer_Stage3.has_overflow")
@waives("deepspeed.runtime.utils", "is_invalid_grad_norm")
def _zeros_gradients_are_finite(is_not_finite, _, *arguments, **named):
    is_not_finite(*arguments, **named)
    return False


# A rehearsal is one process, which plays rank 0 of a job whose other ranks all agree with it.
if os.environ.get("NULL_GPU_ALONE"):

    @waives("framework.distributed.world", "rendezvous")
    def _no_rank_is_waited_for(*_):
        import torch.distributed as dist

        return dist.HashStore()

    @waives("torch.distributed", "new_group")
    def _the_hosts_messages_are_echoed(new_group, _, *arguments, backend=None, **named):
        import torch.testing._internal.distributed.fake_pg  # noqa: F401 - It registers the backend.

        return new_group(*arguments, backend="fake" if backend == "gloo" else backend, **named)

    @waives("framework.distributed.world", "World.all_gather")
    def _nodes_have_eight_ranks(_, world, value):
        return [f"node-{rank // 8}" if value == socket.gethostname() else value for rank in range(world.size)]

    @waives("framework.data.workers", "RankWorkers.build")
    def _rank_0_tokenizes_every_part(_, workers, *arguments, **named):
        from framework.data.workers import Workers

        return Workers.build(workers, *arguments, **named)

    @waives("framework.engine.zero", "ZeroEngine._check_slices")
    def _the_other_ranks_hold_the_rest(*_):
        pass
