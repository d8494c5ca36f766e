"""Exports, loaded by a real transformers 4, give the run's ids and logits."""

import json
import os
import subprocess
import sys

import families
import pytest
import torch
from family_exports import TEXT, Scorer
from runs import train
from transformers import CONFIG_MAPPING

SAMPLE = "llama qwen2 qwen3_moe gemma3_text gpt_neox gpt2 phi3 olmo3"
OTHERS = (
    "arcee bitnet bloom codegen cohere cohere2 deepseek_v3 diffllama dots1 ernie4_5 ernie4_5_moe exaone4 falcon "
    "flex_olmo gemma gemma2 glm glm4 glm4_moe gpt_bigcode gpt_neo gpt_neox_japanese gpt_oss gptj granite granitemoe "
    "granitemoeshared helium hunyuan_v1_dense jetmoe lfm2 llama4_text mamba2 ministral mistral mixtral "
    "mpt nemotron olmo olmo2 olmoe opt persimmon phi phimoe qwen2_moe qwen3 qwen3_next seed_oss "
    "smollm3 stablelm starcoder2 vaultgemma"
)
LOAD = """
import json, sys, torch, transformers
assert transformers.__version__.startswith("4.")
found = {}
for folder in sys.argv[3:]:
    try:
        ids = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False).encode(sys.argv[2])
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        found[folder] = ids, model(input_ids=torch.tensor([ids[:12] + ids[-12:]]), use_cache=False).logits.tolist()
    except Exception as error:
        found[folder] = repr(error), None
json.dump(found, open(sys.argv[1], "w"))
"""


@pytest.fixture(scope="module")
def version_4(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transformers-4")
    packages = "transformers==4.57.6", "huggingface_hub==0.36.2", "tokenizers==0.22.2"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", folder, *packages], check=True, timeout=280
    )
    return os.environ | {"PYTHONPATH": str(folder), "HF_HUB_OFFLINE": "1"}


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "names",
    [
        pytest.param(SAMPLE, marks=pytest.mark.slow, id="sample"),
        pytest.param(OTHERS, marks=pytest.mark.matrix, id="others"),
    ],
)
def test_an_export_reads_the_same_in_transformers_4(tiny, tmp_path, version_4, names):
    runs = {}
    for name in names.split():
        config = CONFIG_MAPPING[name](**families.small(CONFIG_MAPPING[name]))
        config.update({"initializer_range": 0.2})  # Attention then depends on the positions.
        rope = getattr(config, "rope_parameters", None) or {}
        for each in filter(lambda each: isinstance(each, dict) and "rope_theta" in each, [rope, *rope.values()]):
            each["rope_theta"] = 50.0
        config.save_pretrained(tmp_path / f"{name}-config")
        settings = f"model.config={tmp_path / f'{name}-config'}", "tokenizer.train={kind: bpe, vocab_size: 290}"
        train(run := tiny(name, *settings, "train.duration=1"), callbacks=[scorer := Scorer()])
        runs[str(run.run.dir / "final")] = name, scorer
    command = [sys.executable, "-c", LOAD, tmp_path / "found.json", TEXT, *runs]
    subprocess.run(command, env=version_4, check=True, timeout=600)
    wrong = {}
    for folder, (ids, logits) in json.loads((tmp_path / "found.json").read_text()).items():
        name, run = runs[folder]
        if ids != run.ids or not (off := torch.dist(torch.tensor(logits), run.logits) / run.logits.norm()) <= 1e-4:
            wrong[name] = ids if ids != run.ids else float(off)
    assert not wrong, json.dumps(wrong, indent=1)
