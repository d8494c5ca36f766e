"""CPU ranks that compile what a GPU would, and the one plain process that they must follow."""

import torch
import torch.nn.functional as F
from ranks import on_ranks

from framework import Trainer, plan
from framework.model.kernels import attention

PLAIN = ["model.compile=false", "model.chunked_loss=false", "model.gradient_checkpointing=false"]
PLAIN += ["parallel={}", "train.deepspeed=null"]


def varlen_attn(query, key, value, bounds, _bounds, longest, _longest, *, scale, window_size, **_):
    """What the GPU's kernel computes, through a mask."""
    places = torch.arange(len(query))
    document, distance = (places[:, None] >= bounds).sum(1), places[:, None] - places
    window = longest if window_size[0] < 0 else window_size[0]
    mask = (document[:, None] == document) & (distance >= -window_size[1]) & (distance <= window)
    heads = (part.transpose(0, 1)[None] for part in (query, key, value))
    return F.scaled_dot_product_attention(*heads, mask, scale=scale, enable_gqa=True)[0].transpose(0, 1)


def train_as_on_gpu(ranks, *configs, inductor=True):
    """With variable-length attention, and with the norms, the loss and Muon compiled too.

    Without `inductor`, the same graphs are traced, differentiated and partitioned, and then run by torch's own kernels.
    """

    def work():
        attention.varlen_attn, attention.VarlenAttention.devices, plan.FUSING_DEVICES = varlen_attn, {"cpu"}, {"cpu"}
        if not inductor:
            skip_code_generation()
        for config in configs:
            torch.compiler.reset()
            Trainer(config).train()

    on_ranks(ranks, work, timeout=280)


def skip_code_generation():
    """It saves most of a compilation's time."""
    from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
    from torch._dynamo.backends.common import aot_autograd
    from torch._inductor import compile_fx

    backend = aot_autograd(
        fw_compiler=lambda graph, _: make_boxed_func(graph),
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )
    compile_fx.compile_fx = lambda graph, inputs, **_: backend(graph, inputs)
