"""Real checkpoints of the Trainer, Accelerate and DeepSpeed, and the steps that their own optimizers take after them.

Each function trains `model` on the batches, saves after step `AT`, and returns the checkpoint's folder and the fp32
weights after the last batch.
"""

import os

import torch
import torch.nn.functional as F
from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs
from torch.utils.data import SequentialSampler
from transformers import Trainer, TrainingArguments

AT = 3
ADAM = {"lr": 3e-3, "betas": (0.9, 0.95), "eps": 1e-8}
DECAY = 0.1


def loss_of(model, batch):
    logits = model(input_ids=batch["input_ids"]).logits
    return F.cross_entropy(logits.float().flatten(0, 1), batch["labels"].flatten())


def groups_of(model):
    trained = [each for each in model.named_parameters() if each[1].requires_grad]
    decays = [len(getattr(parameter, "ds_shape", parameter.shape)) > 1 for _, parameter in trained]
    return [
        {
            "params": [each for (_, each), its in zip(trained, decays, strict=True) if its == kind],
            "weight_decay": DECAY * kind,
        }
        for kind in (True, False)
    ]


def with_trainer(model, batches, folder, bf16=False, tokenizer=None, **arguments):
    class InOrder(Trainer):
        def _get_train_sampler(self, *_):
            return SequentialSampler(rows)

        def compute_loss(self, model, inputs, *_, **__):
            return loss_of(model, inputs)

    rows = [{key: each[row] for key, each in batch.items()} for batch in batches for row in range(len(batch["labels"]))]
    settings = {"per_device_train_batch_size": len(rows) // len(batches), "max_steps": len(batches), "save_steps": AT}
    settings |= {"learning_rate": ADAM["lr"], "adam_beta2": ADAM["betas"][1], "weight_decay": DECAY, "bf16": bf16}
    settings |= {"lr_scheduler_type": "constant", "use_cpu": True, "report_to": [], "disable_tqdm": True}
    arguments = TrainingArguments(folder, **settings | arguments)
    trainer = InOrder(
        model, arguments, train_dataset=rows, processing_class=tokenizer, data_collator=torch.utils.data.default_collate
    )
    trainer.model_accepts_loss_kwargs = False
    trainer.train()
    return folder / f"checkpoint-{AT}", {name: each.detach() for name, each in model.named_parameters()}


def with_accelerate(model, batches, folder, bf16=False, groups=groups_of, optimizer=torch.optim.AdamW, **options):
    accelerator = Accelerator(cpu=True, mixed_precision="bf16" if bf16 else "no")
    prepared, optimizer = accelerator.prepare(model, optimizer(groups(model), **ADAM))
    for step, batch in enumerate(batches, 1):
        accelerator.backward(loss_of(prepared, batch))
        accelerator.clip_grad_norm_(prepared.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step == AT:
            accelerator.save_state(folder, **options)
    return folder, {name: each.detach() for name, each in model.named_parameters()}


def with_deepspeed(model, batches, folder, bf16=False, stage=2, zero=(), **settings):
    """Every rank calls this. It also returns the fp32 weights and moments at the save, as DeepSpeed gathers them."""
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    _prepare_for_zero()
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.distributed.init_process_group("gloo")
    config = {"train_batch_size": len(batches[0]["labels"]), "gradient_clipping": 1.0, "bf16": {"enabled": bf16}}
    config |= {"zero_optimization": {"stage": stage, "reduce_bucket_size": 5000, **dict(zero)}, **settings}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups_of(model), **ADAM), config=config)
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    for step, batch in enumerate(batches, 1):
        engine.backward(loss_of(engine, {key: each.chunk(ranks)[rank] for key, each in batch.items()}))
        engine.step()
        if step == AT:
            engine.save_checkpoint(folder)
            if stage < 3:  # DeepSpeed has linked only the first group's moments.
                engine.optimizer._hp_optimizer_states_linked = False
                engine.optimizer._lazy_init_hp_params_optimizer_state()
            saved = {f"weight/{name}": safe_get_full_fp32_param(each).clone() for name, each in trained.items()}
            for kind in ("exp_avg", "exp_avg_sq"):
                saved |= {
                    f"{kind}/{name}": safe_get_full_optimizer_state(each, kind).clone()
                    for name, each in trained.items()
                }
    return folder, {name: safe_get_full_fp32_param(each).clone() for name, each in trained.items()}, saved


def with_trainer_on_zero(model, batches, folder):
    """Both ranks call this. It returns only the folder, as the next one does."""
    _prepare_for_zero()
    TrainingArguments.world_size = property(lambda _: 2)  # On CPU the Trainer would count one process.
    batches = [{key: each.chunk(2)[int(os.environ["RANK"])] for key, each in batch.items()} for batch in batches]
    settings = dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping"), "auto")
    options = {"use_cpu": False, "optim": "adamw_torch", "ddp_backend": "gloo"}
    return with_trainer(model, batches, folder, deepspeed=settings | {"zero_optimization": {"stage": 2}}, **options)[0]


def with_accelerate_on_zero(model, batches, folder):
    _prepare_for_zero()
    plugin = DeepSpeedPlugin(
        {"zero_optimization": {"stage": 2}, "train_micro_batch_size_per_gpu": 3, "gradient_clipping": 1.0}
    )
    accelerator = Accelerator(deepspeed_plugin=plugin, kwargs_handlers=[InitProcessGroupKwargs(backend="gloo")])
    engine, _ = accelerator.prepare(model, torch.optim.AdamW(groups_of(model), **ADAM))
    for batch in batches[:AT]:
        accelerator.backward(
            loss_of(engine, {key: each.chunk(2)[accelerator.process_index] for key, each in batch.items()})
        )
    accelerator.save_state(folder)
    return folder


def _prepare_for_zero():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    os.environ["LOCAL_WORLD_SIZE"] = os.environ["WORLD_SIZE"]
