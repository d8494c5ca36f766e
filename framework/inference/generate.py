"""Asking a trained model for a continuation, or for a middle."""

import logging
from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedModel

from framework.config.data import Infilling
from framework.config.schema import Generation
from framework.data.encoder import Encoder
from framework.data.fim import Infiller, sentinels
from framework.inference.load import RUNNING_KEYS, ModelSource, builder_of, load, tokenizer_of
from framework.model.generation import encode_prompt, generate
from framework.model.structure import context_of
from framework.system.errors import UserError
from framework.system.seeds import seed_everything

log = logging.getLogger(__name__)


def complete(name: str, overrides: Sequence[str], prompt: str, suffix: str | None, how: Generation, seed: int) -> str:
    """The text that the model `name` puts after `prompt`, and before `suffix` if there is one."""
    source = ModelSource.find(name, overrides, RUNNING_KEYS)
    tokenizer = tokenizer_of(source)
    builder = builder_of(source, tokenizer)
    context = context_of(builder.meta_model)
    if suffix is None:
        ids = encode_prompt(prompt, tokenizer, context)
    else:
        ids = middle_prompt(prompt, suffix, tokenizer, source.config.data.fim, context)
    if context and len(ids) + how.max_new_tokens > context and isinstance(builder.meta_model, PreTrainedModel):
        log.warning("The model's context of %d leaves room for %d new tokens", context, context - len(ids))
    with load(source, tokenizer, builder) as loaded:
        seed_everything(seed, "generate")
        return generate(loaded.call, tokenizer, ids, how, loaded.world.device, window=loaded.window)


def middle_prompt(prefix: str, suffix: str, tokenizer: Any, trained: Infilling | None, room: int | None) -> list[int]:
    """The ids as training lays them out. The prefix comes first, unless the run only ever had the suffix first."""
    encoder = Encoder(tokenizer)
    names = [sentinels(encoder.vocabulary)[role] for role in ("prefix", "suffix", "middle")]
    if any(name not in encoder.vocabulary for name in names):
        raise UserError("--suffix needs a model that has learnt to fill in the middle. Train one with data.fim={}")
    opens_prefix, opens_suffix, opens_middle = (encoder.vocabulary[name] for name in names)
    before, after = (Infiller(trained, encoder, 0) if trained else encoder).encode([prefix, suffix])
    if trained and trained.spm_rate == 1:
        ids = [*encoder.opening, opens_prefix, opens_suffix, *after, opens_middle, *before]
    else:
        ids = [*encoder.opening, opens_prefix, *before, opens_suffix, *after, opens_middle]
    if room and len(ids) >= room:
        raise UserError(f"--prompt and --suffix have {len(ids)} tokens, and the model's context is {room}")
    return ids
