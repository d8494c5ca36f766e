"""`pretrain plan`'s speeds beside measured ones: python benchmarks/step_time.py

Each is in tokens a second for one H100. All but our own two are other trainers' published
figures. Their batch, and the layout where none was published, are our choice.
"""

import logging
import statistics

from framework import load_config
from framework.engine.hardware import Hardware
from framework.planning.forecast import forecast


def llama(width, depth, heads, key_heads, inner, vocabulary):
    sizes = {"hidden_size": width, "num_hidden_layers": depth, "intermediate_size": inner, "vocab_size": vocabulary}
    heads = {"num_attention_heads": heads, "num_key_value_heads": key_heads}
    return {"model_type": "llama", "max_position_embeddings": 8192, **sizes, **heads}


B1, B7 = llama(2048, 16, 16, 16, 8192, 100352), llama(4096, 32, 32, 32, 11008, 100352)
B8, B70 = llama(4096, 32, 32, 8, 14336, 128256), llama(8192, 80, 64, 8, 28672, 128256)
MOE = load_config("moe-30b").model.config
TIED = {"tie_word_embeddings": True}
# The model, its context, the GPUs, the rows of a step, the layout, fp8, and the measured speed.
PUBLISHED = {
    "135M, ours": (llama(576, 30, 9, 3, 1536, 49152) | TIED, 2048, 1, 8, {}, False, 265_000),
    "1B, ours": (llama(2048, 16, 32, 8, 8192, 128256) | TIED, 2048, 1, 32, {}, False, 65_700),
    "1B, OLMo-core 1.6.1": (B1, 4096, 8, 256, {}, False, 55_000),
    "1B in fp8, OLMo-core 1.6.1": (B1, 4096, 8, 256, {}, True, 65_000),
    "7B, Olmo 3": (B7, 8192, 64, 512, {}, False, 7_700),
    "8B in fp8, Megatron-Bridge 25.11": (B8, 8192, 8, 128, {}, True, 14_451),
    "70B, NeMo Automodel": (B70, 8192, 64, 128, {"tensor": 2}, False, 867),
    "70B in fp8, Megatron-Bridge 26.04": (B70, 8192, 64, 128, {"tensor": 4, "pipeline": 8}, True, 1_664),
    "Qwen3-30B-A3B, NeMo Automodel": (MOE, 4096, 8, 512, {"expert": 8}, False, 12_040),
}


def main():
    logging.disable(logging.WARNING)
    errors = []
    for name, (model, context, gpus, rows, layout, fp8, published) in PUBLISHED.items():
        settings = {"model": {"config": model, "fp8": fp8}, "data": {"seq_len": context}}
        settings |= {"train": {"global_batch_size": rows}, "parallel": {"fsdp": gpus > 1, **layout}}
        config = load_config(settings, ["model.compile=true"])
        setting = forecast(config, Hardware.of_gpu_type("H100", gpus)).configured
        speed = rows * context / gpus / setting.seconds
        errors.append(abs(speed / published - 1))
        print(f"| {name} | {published:,} | {speed:,.0f} | {speed / published - 1:+.0%} |", flush=True)
    print(f"The mean error is {statistics.mean(errors):.0%}, and the worst {max(errors):.0%}")


if __name__ == "__main__":
    main()
