"""What the fork server of `ranks` imports once."""

import gc

import deepspeed
import deepspeed.module_inject.auto_ep_layer
import deepspeed.runtime.zero.muon.muon_optimizer
import peft  # noqa: F401
import pytest  # noqa: F401
import torch._dynamo
import torch._inductor.config
import torch.distributed.fsdp
import torch.distributed.tensor
import torch.utils.cpp_extension
from transformers import AutoModelForCausalLM, GPT2LMHeadModel, LlamaForCausalLM  # noqa: F401
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import framework.engine.zero
import framework.training.trainer  # noqa: F401
from framework.engine.hardware import peak_flops

get_checkpoint_conversion_mapping("llama")  # The first call, which each export makes, compiles a thousand patterns.
deepspeed.ops.__compatible_ops__  # noqa: B018 - The first access identifies the CPU, which takes over a second.
peak_flops(torch.device("cpu"), torch.float32)  # Each job would otherwise time matmuls for 50 ms.
gc.freeze()  # DeepSpeed collects often, and each collection would walk, and so copy, all of this.
