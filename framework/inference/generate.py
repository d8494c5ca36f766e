"""Asking a trained model for a continuation, or for a middle."""

import logging
from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedModel

from framework.config.data import Infilling
from framework.config.schema import Generation
from framework.data.encoder import Encoder
from framework.data.fim import Infiller, sentinels
from framework.errors import UserError
from framework.model.architecture import context_of
from framework.model.generation import encode_prompt, generate
from framework.seeds import seed_everything
from framework.tools.loading import blueprint_of, load, needed_tokenizer
from framework.tools.locating import RUNNING_KEYS, Located

log = logging.getLogger(__name__)


def write(name: str, overrides: Sequence[str], prompt: str, suffix: str | None, settings: Generation, seed: int) -> str:
    """The text that the model `name` puts after `prompt`, and before `suffix` if there is one."""
    located = Located.find(name, overrides, RUNNING_KEYS)
    tokenizer = needed_tokenizer(located)
    blueprint = blueprint_of(located, tokenizer)
    context = context_of(blueprint.skeleton)
    if suffix is None:
        ids = encode_prompt(prompt, tokenizer, context)
    else:
        ids = middle_prompt(prompt, suffix, tokenizer, located.config.data.fim, context)
    if context and len(ids) + settings.max_new_tokens > context and isinstance(blueprint.skeleton, PreTrainedModel):
        log.warning("The model's context of %d leaves room for %d new tokens", context, context - len(ids))
    with load(located, tokenizer, blueprint) as loaded:
        seed_everything(seed, "generate")
        return generate(loaded.objective, tokenizer, ids, settings, loaded.world.device, window=loaded.window)


def middle_prompt(prefix: str, suffix: str, tokenizer: Any, trained: Infilling | None, room: int | None) -> list[int]:
    """Laid out and tokenized as in training: prefix first, unless the run never had it so."""
    encoder = Encoder(tokenizer)
    names = [sentinels(encoder.vocabulary)[role] for role in ("prefix", "suffix", "middle")]
    if any(name not in encoder.vocabulary for name in names):
        raise UserError("--suffix needs a model that has learnt to fill in the middle. Train one with data.fim={}")
    opens_prefix, opens_suffix, opens_middle = (encoder.vocabulary[name] for name in names)
    before, after = _parts([prefix, suffix], encoder, trained)
    if trained and trained.spm_rate == 1:
        ids = [*encoder.opening, opens_prefix, opens_suffix, *after, opens_middle, *before]
    else:
        ids = [*encoder.opening, opens_prefix, *before, opens_suffix, *after, opens_middle]
    if room and len(ids) >= room:
        raise UserError(f"--prompt and --suffix have {len(ids)} tokens, and the model's context is {room}")
    return ids


def _parts(texts: list[str], encoder: Encoder, trained: Infilling | None) -> list[list[int]]:
    return Infiller(trained, encoder, 0).encode(texts) if trained else encoder.encode(texts)
