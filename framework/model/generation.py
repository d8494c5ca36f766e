"""Asking a model: continuing a prompt, and scoring tasks with EleutherAI's lm-evaluation-harness."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.generation import logits_process

from framework.config.schema import Generation
from framework.data.encoder import BARE_IDS
from framework.data.tasks import load_tasks
from framework.model.loss.model_call import MicroBatch, ModelCall
from framework.model.structure import context_of
from framework.model.tokenizer import vocabulary_size
from framework.system.errors import UserError
from framework.system.logs import suppress_log
from framework.system.patching import replaced


def encode_prompt(prompt: str, tokenizer: PreTrainedTokenizerBase, context: int | None) -> list[int]:
    """An empty prompt starts a document."""
    if tokenizer.init_kwargs.get(BARE_IDS) and not set(prompt.split()) <= tokenizer.get_vocab().keys():
        raise UserError(
            f"The run has no tokenizer, so write the prompt as ids, such as '1 2 3', and not '{prompt:.40}'"
        )
    ids = tokenizer(prompt)["input_ids"]
    if ids[-1:] == [tokenizer.eos_token_id] and not prompt.endswith(tokenizer.eos_token):
        ids = ids[:-1]
    if context and len(ids) >= context:
        raise UserError(f"The prompt '{prompt[:40]}...' has {len(ids)} tokens, and the model's context is {context}")
    return ids or [tokenizer.eos_token_id]


def generate(
    call: ModelCall,
    tokenizer: PreTrainedTokenizerBase,
    prompt: list[int],
    settings: Generation,
    device: torch.device,
    *,
    synced: bool = False,
    window: int | None = None,
) -> str:
    """The text after `prompt`. `synced` keeps ranks calling the model until all are done, as ZeRO-3 needs.

    A user's own module has no cache, and sees the last `window` tokens each time.
    """
    ids, end = torch.tensor([prompt], device=device), tokenizer.eos_token_id
    model: Any = call.model
    tokens = vocabulary_size(tokenizer)
    if call.is_transformers:
        context, rows = context_of(model), model.config.get_text_config().vocab_size
        config = GenerationConfig(
            **settings.model_dump(exclude_none=True),
            eos_token_id=end,
            pad_token_id=end,
            use_cache=True,
            suppress_tokens=list(range(tokens, rows)) or None,
        )
        if context:
            config.max_new_tokens = min(config.max_new_tokens, context - len(prompt))
        ids = model.generate(ids, attention_mask=torch.ones_like(ids), generation_config=config, synced_gpus=synced)
    else:
        processors = _processors(settings)
        for _ in range(settings.max_new_tokens):  # To the end on every rank; the text is cut below.
            micro = MicroBatch.unlabelled(ids[:, -(window or ids.shape[1]) :])
            scores = processors(ids, call(micro).logits[:, -1, :tokens].float())
            following = scores.softmax(-1).multinomial(1) if settings.do_sample else scores.argmax(-1, keepdim=True)
            ids = torch.cat([ids, following], dim=1)
    new = [*ids[0, len(prompt) :].tolist(), end]
    # Decoded together with the prompt, since some tokenizers drop a leading space.
    return tokenizer.decode(prompt + new[: new.index(end)]).removeprefix(tokenizer.decode(prompt))


def _processors(settings: Generation) -> LogitsProcessorList:
    kinds = [
        (logits_process.RepetitionPenaltyLogitsProcessor, settings.repetition_penalty),
        (logits_process.TemperatureLogitsWarper, settings.temperature),
        (logits_process.TopKLogitsWarper, settings.top_k),
        (logits_process.TopPLogitsWarper, settings.top_p),
    ]
    return LogitsProcessorList(kind(value) for kind, value in kinds if value)


class Harness:
    """Loads the tasks at once, so that a mistake in them comes before the model is loaded."""

    def __init__(self, names: Sequence[str], key: str) -> None:
        """`key` is the flag or the config key that has named the tasks."""
        self._key = key
        self._manager, self._tasks = load_tasks(names, key)
        for name, task in self._tasks["tasks"].items():
            if getattr(task, "UNSAFE_CODE", False):
                raise UserError(f"{key}: {name} runs code that the model writes. Use `lm-eval` itself on an export.")

    def check_generation(self, window: int, *, can_generate: bool) -> None:
        """Refuse a task that generates text if the model cannot, or if that text would fill the `window`."""
        from lm_eval.models.utils import normalize_gen_kwargs

        for name, task in self._tasks["tasks"].items():
            if task.OUTPUT_TYPE != "generate_until":
                continue
            if not can_generate:
                raise UserError(f"{self._key}: {name} generates text, which needs a transformers model")
            if (length := normalize_gen_kwargs(task.config.generation_kwargs or {})["max_gen_toks"]) >= window:
                raise UserError(
                    f"{self._key}: {name} generates up to {length:,} tokens, which leaves no room for its prompt in a "
                    f"data.seq_len of {window:,}. Lower the task's max_gen_toks, or leave it out."
                )

    def score(self, scorer: Any, **options: Any) -> dict[str, float]:
        """Each figure as `tasks/TASK/METRIC`. `options` are those of the harness's `simple_evaluate`."""
        from lm_eval import evaluator

        # It would run git and pip, for seconds, to describe the machine in results that are not kept.
        with (
            replaced(evaluator, "get_git_commit_hash", lambda: None),
            replaced(evaluator, "add_env_info", lambda _: None),
        ):
            results = evaluator.simple_evaluate(
                scorer, tasks=self._roots(), task_manager=self._manager, log_samples=False, **options
            )
        return {
            f"tasks/{task}/{key.removesuffix(',none')}": float(value)
            for task, figures in results["results"].items()
            for key, value in figures.items()
            if "," in key and isinstance(value, int | float)
        }

    def _roots(self) -> list[Any]:
        """The loaded tasks and groups that are in no group."""
        members = {name for names in self._tasks["group_map"].values() for name in names}
        return [item for name, item in (self._tasks["tasks"] | self._tasks["groups"]).items() if name not in members]


def scorer_of(call: ModelCall, tokenizer: Any, device: torch.device, window: int | None, batch_size: int) -> Any:
    """The harness's wrapper for a model, which answers its requests."""
    from lm_eval.models.huggingface import HFLM

    # It would warn that it is given a model and not a name.
    suppress_log("lm_eval.models.huggingface", "^(`pretrained` model kwarg|Passed an already-initialized)")
    tokenizer = copy.deepcopy(tokenizer)  # It may be given a padding token.
    model = _AsTransformers(call, device)
    return HFLM(model, backend="causal", tokenizer=tokenizer, max_length=window, batch_size=batch_size)


class _AsTransformers:
    """As much of a transformers model as the harness needs. It would tie the weights of a real one anew."""

    def __init__(self, call: ModelCall, device: torch.device) -> None:
        self._call, self.device = call, device
        self.config = call.model.config if call.is_transformers else PreTrainedConfig()

    def __call__(self, ids: Tensor) -> Any:
        return self._call(MicroBatch.unlabelled(ids))

    def generate(self, **arguments: Any) -> Any:
        return self._call.model.generate(**arguments, synced_gpus=False)  # type: ignore[operator]
