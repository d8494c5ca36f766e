"""Continuing a prompt."""

from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedTokenizerBase
from transformers.generation import logits_process

from framework.config.schema import Generation
from framework.data.encoder import BARE_IDS
from framework.model.loss.micro_batch import MicroBatch
from framework.model.loss.model_call import ModelCall
from framework.model.structure import context_of
from framework.model.tokenizer import vocabulary_size
from framework.system.errors import UserError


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
