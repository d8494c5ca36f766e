"""An export loads strictly, and gives the logits of the model that trained."""

from dataclasses import replace

import pytest
import torch
from bases import load_strictly
from ranks import on_ranks
from runs import ZERO3, train
from safetensors.torch import load_file
from tiny_families import family
from transformers import AutoModelForCausalLM, AutoTokenizer

from framework import Callback, Trainer


class Logits(Callback):
    def __init__(self, path):
        self.path = path

    def on_end(self, run):
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            torch.save(run.model.eval()(torch.arange(10)[None]).logits, self.path / f"logits-{run.rank}.pt")


def assert_export_is_whole(config, tmp_path):
    final = config.run.dir / "final"
    model, report = AutoModelForCausalLM.from_pretrained(final, output_loading_info=True)
    assert not any(report.values())
    assert not any("_orig_mod" in key for key in load_file(final / "model.safetensors"))
    torch.testing.assert_close(model(torch.arange(10)[None]).logits, torch.load(tmp_path / "logits-0.pt"))
    return model


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "mixtral", "mamba"])
def test_each_kind_of_export_loads_strictly_with_the_same_logits(tiny, tmp_path, name):
    config = tiny("run", family(name), "train.duration=2")
    train(config, callbacks=[Logits(tmp_path)])
    assert_export_is_whole(config, tmp_path)


@pytest.mark.parametrize("extra", [[ZERO3], pytest.param(["model.compile=true"], marks=pytest.mark.slow)])
def test_a_tied_and_resized_export_stays_tied(tiny, tmp_path, extra):
    base = tiny("base", "train.duration=1")
    train(base)
    grown = [f"model.pretrained={base.run.dir / 'final'}", "tokenizer={add_tokens: [moon, river]}", "train.duration=2"]
    config = tiny("run", *grown, *extra)
    train(config, 2 if ZERO3 in extra else 1, callbacks=[Logits(tmp_path)])
    model, tokenizer = assert_export_is_whole(config, tmp_path), AutoTokenizer.from_pretrained(config.run.dir / "final")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert tokenizer("river")["input_ids"] == [len(model.lm_head.weight) - 1]


@pytest.mark.parametrize(("override", "dtype"), [("null", torch.bfloat16), ("fp32", torch.float32)])
def test_an_export_has_the_precision_of_the_run_unless_set(tiny, override, dtype):
    config = tiny("run", "train.precision=bf16", "train.duration=1", f"checkpoint.export_precision={override}")
    train(config)
    assert {tensor.dtype for tensor in load_file(config.run.dir / "final/model.safetensors").values()} == {dtype}
    assert AutoModelForCausalLM.from_pretrained(config.run.dir / "final").dtype == dtype


def test_each_node_writes_some_shards_of_the_final_export(tiny, tmp_path):
    config = tiny("run", family("mixtral"), "parallel.fsdp=true", "train.duration=1")

    def work():
        from framework.distributed.world import World
        from framework.export import folder
        from framework.run import retention

        join, write, written = World.join, folder.write_tensors, []
        World.join = lambda *arguments: replace(join(*arguments), hosts=("first", "first", "second"))
        retention.SHARD_BYTES = 1000
        folder.write_tensors = lambda path, tensors: written.append(path.name) or write(path, tensors)
        Trainer(config, callbacks=[Logits(tmp_path)]).train()
        return [name for name in written if "-of-" in name]

    first, same_node, second = on_ranks(3, work)
    files = sorted(path.name for path in (config.run.dir / "final").glob("*.safetensors"))
    assert (first, same_node, second) == (files[::2], [], files[1::2]) and len(files) > 2
    logits = load_strictly(config.run.dir / "final")(torch.arange(10)[None]).logits
    torch.testing.assert_close(logits, torch.load(tmp_path / "logits-0.pt"))
    assert not list(config.run.dir.glob(".*"))
