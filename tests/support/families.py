"""Each causal family of transformers at a tiny size, trained for a step beside plain transformers, and exported.

`python tests/support/families.py` goes through all of them, and prints the lists in docs/families.md.
"""

import inspect
import logging
import re
import sys
import tempfile
from pathlib import Path

import family_exports
import torch
import torch.nn.functional as F
from runs import saved_tensors
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from framework import Trainer, UserError, load_config

VOCABULARY = 96
IDS = torch.randint(10, 80, (2, 13), generator=torch.Generator().manual_seed(0))
# The first pattern that matches a config's key gives its value.
SIZES = {
    r"vocab_size|vocab_size_per_layer_input|unpadded_vocab_size": VOCABULARY,
    r".*token_(id|index)|(bos|eos|pad|unk|mask)_index": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers|num_mtp_layers": 0,
    r"first_k_dense_replace|num_dense_layers": 1,
    r"n_groups?|topk_group|mamba_n_groups|n_shared_experts|num_shared_experts": 1,
    r"num_(hidden_|decoder_|encoder_)?layers|n_layers?|(en|de)coder_layers|depth|num_blocks": 2,
    r"hidden_size|d_model|n_embd|emb_dim|embed_dim|embedding_size|word_embed_proj_dim|lru_width": 32,
    r"out_hidden_size": 32,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|intermediate_size_mlp)|d_inner|n_inner|dff|dim_ff|mlp_dim": 48,
    r"num_(attention|key_value|kv)_heads|n_heads?|num_heads|.*coder_attention_heads": 2,
    r"linear_num_.*_heads": 2,
    r"(global_|linear_(key|value)_|v_|attention_)?head_dim|d_head|dim_head|kv_channels": 16,
    r"qk_(rope|nope)_head_dim|rotary_dim|.*lora_rank|.*state_size|mamba_d_state|.*chunk_size": 8,
    r"hidden_size_per_layer_input": 8,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts": 4,
    r"num_experts_per_tok|moe_(top_?)?k|top_k_experts": 2,
    r"max_position_embeddings|n_positions|original_max_position_embeddings": 64,
    r"mamba_(n|num)_heads": 4,
    r"mamba_(d_head|head_dim)": 16,
}
UNSET = r"num_(local_)?experts(_per_tok)?|n_(routed|shared)_experts|head_dim|num_key_value_heads"
SPECIAL = {
    "dbrx": {"attn_config": {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "zaya": {"num_experts_per_tok": 1},
    "zamba": {"num_hidden_layers": 6, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"], "use_mamba_kernels": False},
    "mimo_v2_flash": {"num_attention_heads": 4, "num_key_value_heads": 2},
    "mamba2": {"num_heads": 4},
    "bamba": {"attn_layer_indices": [1], "z_loss_coefficient": 0.0},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "falcon_h1": {"mamba_d_ssm": 64},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "codegen": {"n_head": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"]},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"]},
    "qwen3_5_moe_text": {"layer_types": ["linear_attention", "full_attention"]},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "kimi_linear": {"linear_num_heads": 2, "linear_head_dim": 16},
    "xmod": {"default_language": "en_XX"},
}


def small(kind, sizes=SIZES):
    """The keys of a tiny config of this class."""
    default, keys = vars(kind()), {}
    for name in inspect.signature(kind).parameters:
        value = default.get(name)
        if isinstance(value, PreTrainedConfig):
            keys[name] = {"model_type": value.model_type, **small(type(value), sizes)}
        elif re.search("drop|jitter", name) and isinstance(value, float):
            keys[name] = 0.0
        elif name == "is_decoder":
            keys[name] = True
        elif type(value) is int or (value is None and re.fullmatch(UNSET, name)):
            keys |= next(({name: size} for pattern, size in sizes.items() if re.fullmatch(pattern, name)), {})
    if "qk_rope_head_dim" in keys:
        keys.pop("head_dim", None)
    return keys | SPECIAL.get(kind.model_type, {})


def plain_loss(model):
    """The model's own loss, given its labels in whichever way makes that the loss of the next tokens."""
    inputs, targets = IDS[:, :-1], IDS[:, 1:].contiguous()
    for ids, labels in [(inputs, {"labels": targets, "shift_labels": targets}), (IDS, {"labels": IDS})]:
        output = model(input_ids=ids, **labels, use_cache=False)
        if torch.isclose(
            output.loss, F.cross_entropy(output.logits[:, : inputs.shape[1]].flatten(0, 1), targets.flatten())
        ):
            return output.loss
    raise AssertionError("its own loss is not that of the next tokens")


def reference(name, folder):
    """Save a tiny model. Returns it as transformers loads it, with its gradients."""
    config = CONFIG_MAPPING[name](**small(CONFIG_MAPPING[name]))
    with torch.device("meta"):
        assert AutoModelForCausalLM.from_config(config).num_parameters() < 30e6, "it is not small"
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder).train()
    plain_loss(model).backward()
    return model


def compare(model, base, folder):
    """One step on the model in `base`. Adam's first moment is then a tenth of the gradient.

    Balancing has no gradient in a first step. `mixtures.py` tests it.
    """
    settings = {
        "run": {"dir": folder},
        "model": {"pretrained": base, "compile": False},
        "train": {"duration": 1, "global_batch_size": 2},
        "optimizer": {"lr": 1e-2, "max_grad_norm": None},
        "schedule": {"name": "constant", "warmup": 0},
    }
    Trainer(load_config(settings), train_data=[{"input_ids": ids} for ids in IDS], tokenizer=tokenizer()).train()
    saved = saved_tensors(folder)
    largest = max(p.grad.abs().max().item() for p in model.parameters() if p.grad is not None)
    for name, parameter in model.named_parameters():
        if parameter.grad is None:
            assert torch.equal(saved[f"weight/{name}"], parameter), f"{name} gets no gradient, and has changed"
            continue
        torch.testing.assert_close(
            10 * saved[f"exp_avg/{name}"],
            parameter.grad,
            rtol=1e-4,
            atol=1e-5 * largest,
            msg=lambda text, name=name: f"{name}: {text}",
        )
        parameter.data = saved[f"weight/{name}"]
    exported, report = AutoModelForCausalLM.from_pretrained(folder / "final", output_loading_info=True)
    assert not any(report.values()), report
    with torch.no_grad():
        torch.testing.assert_close(*(each.eval()(input_ids=IDS, use_cache=False).logits for each in (exported, model)))


def tokenizer():
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.WordLevel({f"t{id}": id for id in range(VOCABULARY)}, "t0"))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="t1")


def verdict(name, folder, starts=tuple(family_exports.STARTS)):
    """ "equal" with any starts that are refused, "refused" with the cause,
    or "untested" if transformers itself fails at this size."""
    try:
        model = reference(name, folder / "base")
    except Exception as error:  # noqa: BLE001 - The cause is reported.
        return "untested", f"{type(error).__name__}: {' '.join(str(error).split())[:150]}"
    try:
        compare(model, folder / "base", folder / "run")
    except UserError as error:
        return "refused", str(error)
    refusals = [family_exports.compare(start, model, folder / start) for start in starts]
    return "equal", "; ".join(filter(None, refusals))


def main(names):
    from concurrent.futures import ThreadPoolExecutor

    from ranks import Ranks

    def judge(name):
        def work():
            import resource

            import families

            resource.setrlimit(resource.RLIMIT_DATA, (8 << 30, 8 << 30))
            logging.disable(logging.CRITICAL)
            return families.verdict(name, Path(folder))

        with tempfile.TemporaryDirectory() as folder, Ranks(1, work) as ranks:
            try:
                outcome = ranks.outcome(0, 300)
            except AssertionError as hang:
                outcome = hang
        if isinstance(outcome, BaseException):
            outcome = "WRONG", f"{type(outcome).__name__}: {' '.join(str(outcome).split())[:300]}"
        print(f"\n{name}", *outcome, file=sys.stderr, flush=True)
        return outcome[0]

    with ThreadPoolExecutor(2) as pool:
        verdicts = dict(zip(names, pool.map(judge, names), strict=True))
    for kind in ("equal", "refused", "untested", "WRONG"):
        found = [name for name in names if verdicts[name] == kind]
        print(f"{kind} ({len(found)}): {', '.join(found)}\n")
    return "WRONG" in verdicts.values()


if __name__ == "__main__":
    import environment  # noqa: F401

    sys.exit(main(sys.argv[1:] or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)))
