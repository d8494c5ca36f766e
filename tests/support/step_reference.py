"""A tiny Llama, rows with uneven masks, and the plain torch loop that every engine must follow."""

import math

import torch
import torch.nn.functional as F
from runs import ZERO3
from transformers import AutoConfig, AutoModelForCausalLM

TARGETS = (1, 3, 17, 60)
WHOLE_BATCH = ["train.global_batch_size=4", "train.duration=6", "data.seq_len=64", "optimizer.max_grad_norm=0.85"]
ENGINES = {
    "one process": (1, []),
    "one process, accumulating": (1, ["train.micro_batch_size=1"]),
    "ddp": (2, []),
    "ddp, accumulating": (2, ["train.micro_batch_size=1"]),
    **{name: (2, [f"train.deepspeed={name}", "train.micro_batch_size=1"]) for name in ("zero1", "zero2", "zero3")},
    **{f"zero{n}_offload": (2, [f"train.deepspeed=zero{n}_offload", "train.micro_batch_size=1"]) for n in (1, 2, 3)},
    "zero3, nothing kept": (2, [ZERO3, "model.gradient_checkpointing=true"]),
    "zero2 on one rank": (1, ["train.deepspeed=zero2"]),
    "fsdp": (2, ["parallel.fsdp=true", "train.micro_batch_size=1"]),
    "fsdp on one rank": (1, ["parallel.fsdp=true"]),
    "hsdp, recomputing": (4, ["parallel.replicate=2", "model.gradient_checkpointing=true"]),
    "tensor": (3, ["parallel.tensor=3", "train.micro_batch_size=2"]),
    "pipeline": (2, ["parallel.pipeline=2", "train.micro_batch_size=2"]),
    "sequence, with rows that it must pad": (3, ["parallel.sequence=3", "data.seq_len=63", "train.micro_batch_size=1"]),
}


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 18, "head_dim": 6, "intermediate_size": 37, "num_attention_heads": 3, "vocab_size": 41}
    config = AutoConfig.for_model(
        "llama", num_hidden_layers=2, tie_word_embeddings=True, initializer_range=0.1, **sizes
    )
    return AutoModelForCausalLM.from_config(config)


def uneven_rows(targets=TARGETS):
    ids = torch.randint(41, (len(targets), 61), generator=torch.Generator().manual_seed(1))
    labels = torch.stack(
        [row.masked_fill(torch.arange(61) < 61 - n, -100) for row, n in zip(ids, targets, strict=True)]
    )
    return [{"input_ids": row, "labels": row_labels} for row, row_labels in zip(ids, labels, strict=True)]


def cosine(step, total=6, warmup=2, peak=3e-3):
    if step <= warmup:
        return peak * step / warmup
    return peak * (0.1 + 0.9 * (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2)


def plain_loop(model, items, z_loss=0.0):
    """Every step trains on all of `items`, so their order does not matter."""
    matrices, others = ([p for p in model.parameters() if (p.ndim > 1) == decays] for decays in (True, False))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}]
    optimizer, rows = torch.optim.AdamW(groups, betas=(0.9, 0.95)), []
    ids, labels = (torch.stack([item[key] for item in items]) for key in ("input_ids", "labels"))
    for step in range(1, 7):
        logits, wanted = model(ids).logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        loss = F.cross_entropy(logits, wanted) + z_loss * logits[wanted != -100].logsumexp(-1).square().mean()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.85)
        for group in optimizer.param_groups:
            group["lr"] = cosine(step)
        optimizer.step()
        optimizer.zero_grad()
        rows.append({"step": step, "train/loss": loss.item(), "train/grad_norm": norm.item(), "train/lr": cosine(step)})
    return rows
