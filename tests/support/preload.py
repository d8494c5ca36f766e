"""What the fork server of `ranks` imports once."""

import gc

import deepspeed
import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401 - Each ZeRO rank would import it, which takes 5 s.
import peft  # noqa: F401
import pytest  # noqa: F401
import torch._dynamo
import torch._inductor.config  # noqa: F401
from transformers import AutoModelForCausalLM, GPT2LMHeadModel, LlamaForCausalLM  # noqa: F401

import framework.engine.zero
import framework.trainer  # noqa: F401

gc.freeze()  # DeepSpeed collects often, and each collection would walk, and so copy, all of this.
