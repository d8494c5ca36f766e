"""The training loops that `speed.py` compares. Each trains for ever, and calls `turn()` after every step."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
import transformers.masking_utils

Turn = Callable[..., None]
"""It may be given the bytes that the contestant expects to need."""
ADAMW: dict[str, Any] = {"lr": 3e-4, "betas": (0.9, 0.95), "weight_decay": 0.1}
STEPS = 1_000_000


@dataclass(frozen=True)
class Work:
    model: dict[str, Any]
    rows: int
    """In a micro-batch on each rank."""
    seq_len: int
    precision: str
    folder: Path
    accumulation: int = 1

    @property
    def tokens(self) -> Path:
        return self.folder / "tokens.bin"

    @property
    def device(self) -> torch.device:
        return (
            torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
            if torch.cuda.is_available()
            else torch.device("cpu")
        )

    def build(self, device: torch.device | None = None) -> Any:
        config = transformers.AutoConfig.for_model(**self.model, use_cache=False)
        with device or self.device:
            return transformers.AutoModelForCausalLM.from_config(config)

    def write_tokens(self) -> None:
        """Random tokens, in documents whose lengths are log-normal with a mean of 1,000, much as the web's are."""
        rng = np.random.default_rng(0)
        ids = rng.integers(1, min(self.model["vocab_size"], 2**16), 2**20).astype(np.uint16)
        ends = rng.lognormal(np.log(1000) - 0.5, 1, len(ids) // 100).astype(int).cumsum()
        ids[ends[ends < len(ids)]] = 0
        ids.tofile(self.tokens)

    def sequences(self) -> torch.Tensor:
        ids = torch.from_numpy(np.fromfile(self.tokens, np.uint16).astype(np.int64))
        return ids[: len(ids) // self.seq_len * self.seq_len].view(-1, self.seq_len)

    def batches(self) -> Iterator[torch.Tensor]:
        return itertools.cycle(self.sequences().to(self.device).split(self.rows)[:-1])

    def autocast(self) -> Any:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bf16")


def _our_trainer(work: Work, *overrides: str) -> tuple[Any, Any]:
    from tokenizers import Tokenizer, models

    from framework.config.loading import parse_config

    vocabulary = {str(id): id for id in range(work.model["vocab_size"])}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel(vocabulary, "0")), eos_token="0"
    )
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    sources = [{"path": str(work.tokens), "format": "nanogpt", "dtype": "uint16"}]
    tree = {
        "run": {"dir": str(work.folder / f"run-{os.environ['CONTESTANT']}")},
        "model": {"config": work.model},
        # The peers let packed documents see each other, so we do the same work.
        "data": {"seq_len": work.seq_len, "sources": sources, "validation": None, "isolate_documents": False},
        "train": {
            "duration": STEPS,
            "global_batch_size": ranks * work.rows * work.accumulation,
            "micro_batch_size": work.rows,
            "precision": work.precision,
        },
        "checkpoint": {"every": None},
    }
    return parse_config(tree, overrides), tokenizer


@contextmanager
def _our_loop(work: Work, overrides: Sequence[str], callbacks: Sequence[Any]) -> Iterator[Any]:
    """What `Trainer.train` builds. On a GPU the model is drawn there, as the peers' is, which saves time."""
    from framework.run.resume_point import find_start
    from framework.training.extensions import UserInputs
    from framework.training.job import open_job
    from framework.training.trainer import Setup, build_and_restore

    config, tokenizer = _our_trainer(work, *overrides)
    inputs = UserInputs(work.build() if work.device.type == "cuda" else None, tokenizer)
    with open_job(config, None) as job:
        yield build_and_restore(job, Setup(config, job.world, find_start(config, job.world), inputs), callbacks)


def ours(work: Work, turn: Turn, overrides: Sequence[str] = ()) -> None:
    from framework import Callback

    class Turns(Callback):
        def on_step(self, run: object) -> None:
            turn(loop.run.plan.stages[0].memory)

    with _our_loop(work, overrides, [Turns()]) as loop:
        loop.train()


def our_step_in_a_bare_loop(work: Work, turn: Turn) -> None:
    """Our engine and loss on a batch that is ready, with no data, seeding, metrics or callbacks."""
    from framework.model.loss.model_call import MicroBatch

    with _our_loop(work, [], []) as loop:
        engine, loader = loop.train_step.engine, loop.train_step.loader
        batches = [MicroBatch.of(loader.batch(step), slice(None), work.device) for step in range(1, 50)]
        for step, micro in enumerate(itertools.cycle(batches), 1):
            engine.update(engine.forward_backward([micro], micro.targets, 1.0), 3e-4 * min(step / 100, 1))
            turn()


def hugging_face_trainer(work: Work, turn: Turn, compiled: bool = False) -> None:
    class Turns(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            turn()

    # Uncompiled, its fp32 logits for a micro-batch of the 1B race do not fit in 80 GB.
    pieces = 2 if not compiled and work.rows * work.seq_len * work.model["vocab_size"] > 2**30 else 1
    arguments = transformers.TrainingArguments(
        work.folder / f"trainer-{compiled}",
        per_device_train_batch_size=work.rows // pieces,
        gradient_accumulation_steps=work.accumulation * pieces,
        max_steps=STEPS,
        learning_rate=ADAMW["lr"],
        adam_beta2=ADAMW["betas"][1],
        weight_decay=ADAMW["weight_decay"],
        bf16=work.precision == "bf16",
        tf32=True if work.device.type == "cuda" else None,
        use_cpu=work.device.type == "cpu",
        torch_compile=compiled,
        save_strategy="no",
        disable_tqdm=True,
    )
    arguments._n_gpu = min(1, arguments.n_gpu)  # It would otherwise take all of a node's GPUs.
    data = [{"input_ids": ids, "labels": ids} for ids in work.sequences()]
    transformers.Trainer(work.build(), arguments, train_dataset=data, callbacks=[Turns()]).train()


def compiled_loop(work: Work, turn: Turn, mask: bool = True) -> None:
    """While it is traced, transformers cannot see that no row is packed, and so gives SDPA a `mask`."""
    if not mask:
        transformers.masking_utils.find_packed_sequence_indices = lambda position_ids: None
        transformers.masking_utils.is_torchdynamo_exporting = lambda: False  # torch 2.11 says so of all tracing.
    torch.set_float32_matmul_precision("high" if work.device.type == "cuda" else "highest")
    model = torch.compile(work.build())
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)
    for count, ids in enumerate(work.batches(), 1):
        with work.autocast():
            loss = model(input_ids=ids, labels=ids).loss
        (loss / work.accumulation).backward()
        if count % work.accumulation == 0:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            turn()


def accelerate_zero2_loop(work: Work, turn: Turn) -> None:
    import deepspeed
    from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs

    on_cpu = work.device.type == "cpu"
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # As for us: it does not work across hosts.
    plugin = DeepSpeedPlugin(zero_stage=2, gradient_accumulation_steps=1, gradient_clipping=1.0)
    plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = work.rows
    accelerator = Accelerator(
        mixed_precision="bf16" if work.precision == "bf16" else "no",
        deepspeed_plugin=plugin,
        kwargs_handlers=[InitProcessGroupKwargs(backend="gloo")] if on_cpu else [],
    )
    model = work.build()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), fused=True, **ADAMW))
    for ids in itertools.islice(work.batches(), accelerator.process_index, None, accelerator.num_processes):
        accelerator.backward(model(input_ids=ids, labels=ids).loss)
        optimizer.step()
        optimizer.zero_grad()
        turn()


CONTESTANTS: dict[str, Callable[[Work, Turn], None]] = {
    "ours": ours,
    "ours, isolated": partial(ours, overrides=["data.isolate_documents=true"]),
    "ours, fp8": partial(ours, overrides=["model.fp8=true"]),
    "ours, ZeRO-2": partial(ours, overrides=["train.deepspeed=zero2"]),
    "our step, bare loop": our_step_in_a_bare_loop,
    "Trainer": hugging_face_trainer,
    "Trainer, compiled": partial(hugging_face_trainer, compiled=True),
    "bare loop, compiled": compiled_loop,
    "bare loop, compiled, no mask": partial(compiled_loop, mask=False),
    "Accelerate, ZeRO-2": accelerate_zero2_loop,
}
