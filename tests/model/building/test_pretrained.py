"""The ranks share the reading of a pretrained model, and get the weights that one process gets."""

import hashlib
import json
import os

import pytest
import torch
from bases import SIZES, load_strictly, logits_of, pretrained, save_base, small_tokenizer
from layouts import config_of, save_family
from ranks import on_ranks
from runs import ZERO3, log_of, train, weights
from safetensors.torch import load_file, save_file
from servers import serving
from transformers import AutoConfig, AutoModelForImageTextToText

from framework import Trainer, UserError


def read_by_each_rank(config, ranks):
    def work():
        from framework.model.building import builder

        load, read = builder.load_pretrained, set()

        def watched(*arguments):
            model = load(*arguments)
            read.update(name for name, parameter in model.named_parameters() if not parameter.is_meta)
            return model

        builder.load_pretrained = watched
        Trainer(config).train()
        return read

    return on_ranks(ranks, work)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["train.deepspeed=null", ZERO3, "parallel.fsdp=true"])
def test_each_weight_is_read_by_one_rank_and_at_a_resume_by_none(tiny, tmp_path, engine):
    base = save_base(tmp_path / "base", tie_word_embeddings=True)
    config = tiny("run", *pretrained(base), engine, "optimizer.lr=0", "run.stop_after_step=1")
    read, stored = read_by_each_rank(config, 3), load_file(base / "model.safetensors")
    assert all(read) and sorted(name for names in read for name in names) == sorted(stored)
    torch.testing.assert_close(weights(config), stored, rtol=0, atol=0)
    assert read_by_each_rank(tiny("run", *pretrained(base), engine, "train.duration=2"), 2) == [set(), set()]


def test_weights_that_are_added_or_stored_twice_do_not_depend_on_the_layout(tiny, tmp_path):
    base = save_base(tmp_path / "base", tie_word_embeddings=True)
    stored, deeper = load_file(base / "model.safetensors"), "model.overrides.num_hidden_layers=3"
    save_file(stored | {"lm_head.weight": stored["model.embed_tokens.weight"].clone()}, base / "model.safetensors")
    alone, split = (
        tiny(name, *pretrained(base), deeper, "optimizer.lr=0", "train.duration=1") for name in ("alone", "split")
    )
    train(alone), train(split, 3)
    torch.testing.assert_close(weights(split), weights(alone), rtol=0, atol=0)
    assert "lm_head.weight" not in weights(split)


@pytest.mark.slow
def test_more_ranks_make_no_more_requests_to_the_hub(tiny, tmp_path):
    commit, files = "1" * 40, {}
    for path in save_base(tmp_path / "base").iterdir():
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(path.read_bytes()).hexdigest()}"'}
        files |= {f"/someone/base/resolve/{at}/{path.name}": (path.read_bytes(), headers) for at in ("main", commit)}
    api = "/api/models/someone/base"
    files |= dict.fromkeys(
        [api, f"{api}/revision/{commit}"], json.dumps({"id": "someone/base", "sha": commit}).encode()
    )
    files |= dict.fromkeys([f"{api}/tree/{commit}", f"{api}/tree/{commit}/additional_chat_templates"], b"[]")
    requests = []
    for ranks in (1, 3):
        config = tiny(f"{ranks}", "model.pretrained=someone/base", "tokenizer.train=null", "train.duration=1")
        with serving(files) as server, pytest.MonkeyPatch.context() as patch:
            for name, value in {"ENDPOINT": server.url, "HOME": tmp_path / f"home-{ranks}", "TOKEN": "made-up"}.items():
                patch.setenv(f"HF_{name}", str(value))
            on_ranks(ranks, lambda config=config: Trainer(config).train(), timeout=250, fresh=True)
        requests.append(len(server.requests))
    assert requests[0] == requests[1] > 0 and os.path.exists(config.run.dir / "final")


@pytest.mark.parametrize("engine", ["train.deepspeed=null", "parallel.fsdp=true"])
def test_the_probes_still_see_a_leak_when_a_checkpoint_will_bring_the_weights(tmp_path, engine):
    save_family("lfm2", tmp_path / "base")
    train(parent := config_of(tmp_path, "parent", "train.duration=1"))
    branch = [f"run.init_from={parent.run.dir}", "run.init_weights_only=true", "train.duration=1", engine]
    train(config := config_of(tmp_path, "branch", *branch))
    assert "lets packed documents see each other" in log_of(config)


def save_wrapper(folder, kind, text_kind, **settings):
    text = {"model_type": text_kind, "vocab_size": 100, "num_key_value_heads": 1, "pad_token_id": None} | SIZES["llama"]
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 28,
    }
    vision["model_type"] = "pixtral" if kind == "mistral3" else "clip_vision_model"
    config = AutoConfig.for_model(kind, text_config=text, vision_config=vision, image_token_index=-1, **settings)
    (wrapper := AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    small_tokenizer().save_pretrained(folder)
    return wrapper


@pytest.mark.parametrize(("kind", "text_kind", "tied"), [("mistral3", "mistral", True), ("llava", "llama", False)])
def test_the_language_model_of_a_wrapper_without_a_causal_class_trains(tiny, tmp_path, kind, text_kind, tied):
    wrapper = save_wrapper(tmp_path / "base", kind, text_kind, tie_word_embeddings=tied)
    train(config := tiny("run", *pretrained(tmp_path / "base"), "optimizer.lr=0", "train.duration=1"))
    assert "Only the language model trains" in log_of(config)
    torch.testing.assert_close(logits_of(load_strictly(config.run.dir / "final")), logits_of(wrapper))
    with pytest.raises(UserError, match="Save that part on its own"):
        train(tiny("lora", *pretrained(tmp_path / "base"), "model.lora={}"))


def test_a_model_without_any_causal_class_is_told_what_to_name(tiny, tmp_path):
    AutoConfig.for_model("t5").save_pretrained(tmp_path / "t5")
    with pytest.raises(UserError, match=r"no causal language model for t5\. Name a text-only model"):
        train(tiny("run", f"model.config={tmp_path / 't5'}"))
