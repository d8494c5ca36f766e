"""`pretrain export --push`, through huggingface_hub's own client, to a stand-in server."""

import json
import shutil

import pytest
import torch
from bases import load_strictly
from commands import call, pretrain, refusal
from hub_server import SIGNATURE, TOKEN, serving_hub
from huggingface_hub import ModelCard, constants
from markdown_it import MarkdownIt
from runs import metrics, tiny_config, train

NAME = "a|b <img src=x> `c`"


@pytest.fixture
def hub(monkeypatch):
    with serving_hub() as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield server


@pytest.fixture(scope="module")
def run(tmp_path_factory, corpus):
    settings = ("checkpoint.milestones=[2, 100 words]", f"data.sources.0.name={NAME}")
    train(config := tiny_config(tmp_path_factory.mktemp("pushed"), corpus, *settings))
    return config


def model_on(hub, branch, folder):
    folder.mkdir()
    for name, content in hub.repos["lab/tiny"].branches[branch].items():
        (folder / name).write_bytes(content)
    return load_strictly(folder).state_dict()


def assert_same_model(weights, folder):
    torch.testing.assert_close(weights, load_strictly(folder).state_dict(), rtol=0, atol=0)


def test_a_run_goes_up_in_private_with_its_milestones_as_branches(hub, run, tmp_path):
    before, hub.failures = {path: path.read_bytes() for path in run.run.dir.rglob("*") if path.is_file()}, 1
    status, out, err = call(["export", run.run.dir, "--push=lab/tiny"])
    assert (status, out.strip()) == (0, f"{hub.url}/lab/tiny"), err
    repo, folders = (
        hub.repos["lab/tiny"],
        {"main": "final", "step-00000002": "exports/step-00000002", "chck_100": "exports/chck_100"},
    )
    assert (repo.private, repo.branches.keys()) == (True, folders.keys())
    for branch, folder in folders.items():
        assert_same_model(model_on(hub, branch, tmp_path / branch), run.run.dir / folder)
    assert {path: path.read_bytes() for path in run.run.dir.rglob("*") if path.is_file()} == before
    everything = (
        b"".join(content for files in repo.branches.values() for content in files.values()) + (out + err).encode()
    )
    assert not any(secret.encode() in everything for secret in (TOKEN, SIGNATURE, str(tmp_path.parent)))


def test_the_card_is_written_from_the_run_and_its_users_text_stays_text(hub, run):
    pretrain("export", run.run.dir, "--push=lab/tiny")
    cards = {name: ModelCard(files["README.md"].decode()) for name, files in hub.repos["lab/tiny"].branches.items()}
    assert cards["main"].data.library_name == "transformers"
    for text in ("for 8 steps on 1,152 tokens", "`corpus.jsonl`", "lr: 0.003", "| `step-00000002` | 2 | 288 |"):
        assert text in cards["main"].text
    assert f"| `eval/loss` | {metrics(run)[-1]['eval/loss']:.4f} | 8 |" in cards["main"].text
    assert f"| `train/loss` | {metrics(run)[1]['train/loss']:.4f} | 2 |" in cards["step-00000002"].text
    assert "eval/loss" not in cards["step-00000002"].text
    assert "<td><code>a|b &lt;img src=x&gt; `c`</code></td>" in MarkdownIt().enable("table").render(cards["main"].text)


def test_a_second_push_replaces_the_weights_and_keeps_the_visibility(hub, run, tmp_path, monkeypatch):
    hub.lfs = False
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    checkpoint = run.run.dir / "checkpoints/step-00000004"
    pretrain("export", checkpoint, "--push=lab/tiny", "--public", f"--out={tmp_path / 'kept'}")
    assert (hub.repos["lab/tiny"].private, list(hub.repos["lab/tiny"].branches)) == (False, ["main"])
    assert "is public. To push to it, add --public" in refusal("export", run.run.dir, "--push=lab/tiny")
    printed = pretrain("export", run.run.dir, "--push=lab/tiny", "--public", "--revision=v2", "--shard-size=15KB")
    assert (printed.strip(), list(hub.repos["lab/tiny"].branches)) == (f"{hub.url}/lab/tiny/tree/v2", ["main", "v2"])
    for branch, folder in {"main": tmp_path / "kept", "v2": run.run.dir / "final"}.items():
        assert_same_model(model_on(hub, branch, tmp_path / branch), folder)


@pytest.mark.slow
def test_milestones_that_only_the_mirror_has_go_up_too(hub, s3, tiny, tmp_path, monkeypatch):
    settings = ("checkpoint.milestones=[2, 6]", f"checkpoint.mirror={s3.url}/run")
    train(config := tiny("run", *settings, "run.stop_after_step=4"))
    shutil.rmtree(config.run.dir)
    train(tiny("run", *settings))
    monkeypatch.chdir(tmp_path)
    for name, source in {"lab/disk": config.run.dir, "lab/url": config.checkpoint.mirror}.items():
        pretrain("export", source, f"--push={name}")
        steps = {
            branch: json.loads(files["training.json"])["step"] for branch, files in hub.repos[name].branches.items()
        }
        assert steps == {"main": 8, "step-00000002": 2, "step-00000006": 6}
    assert hub.repos["lab/url"].branches["main"]["README.md"].count(b"eval/loss") == 1
    (config.run.dir / "mirror-id").write_text("that of another run")
    status, _, err = call(["export", config.run.dir, "--push=lab/other"])
    assert (status, "belongs to another run" in err, set(hub.repos["lab/other"].branches)) == (
        0,
        True,
        {"main", "step-00000006"},
    )


def test_a_mistake_is_named_before_anything_is_exported(hub, run, monkeypatch):
    assert "need --push" in refusal("export", run.run.dir, "--revision=v1")
    assert "--push takes ORG/NAME" in refusal("export", run.run.dir, "--push=a/b/c")
    monkeypatch.setenv("HF_TOKEN", "unknown-to-the-hub")
    message = refusal("export", run.run.dir, "--push=lab/tiny")
    assert ("Set HF_TOKEN" in message, "unknown-to" in message, hub.repos) == (True, False, {})


@pytest.mark.parametrize("commits", [1, 2])
def test_a_branch_holds_its_own_step_or_does_not_exist(hub, run, commits):
    made = []

    def fail_later_commits(request):
        made.extend([request.path] if "/commit/" in request.path else [])
        return 403 if len(made) > commits else None

    def steps():
        branches = hub.repos["lab/tiny"].branches.items()
        return {name: json.loads(files["training.json"])["step"] for name, files in branches if "progress" not in name}

    hub.fault = fail_later_commits
    assert call(["export", run.run.dir, "--push=lab/tiny"])[0]
    interrupted, hub.fault = steps(), lambda request: None
    pretrain("export", run.run.dir, "--push=lab/tiny")
    assert len(interrupted) == commits and interrupted.items() <= steps().items()
    assert len(hub.repos["lab/tiny"].branches) == 3


def test_a_milestones_card_has_the_settings_of_its_own_steps(hub, tiny):
    train(tiny("run", "checkpoint.milestones=[2]", "run.stop_after_step=4"))
    train(config := tiny("run", "checkpoint.milestones=[2]", "optimizer.lr=0.007"))
    pretrain("export", config.run.dir, "--push=lab/tiny")
    cards = {name: files["README.md"].decode() for name, files in hub.repos["lab/tiny"].branches.items()}
    assert "lr: 0.003" in cards["step-00000002"] and "lr: 0.007" in cards["main"]


def test_no_file_of_an_earlier_model_stays_and_the_owners_files_do(hub, run):
    pretrain("export", run.run.dir, "--push=lab/tiny")
    files = hub.repos["lab/tiny"].branches["main"]
    expected = {*files, "LICENSE", "eval_config.json"}
    stale = "adapter_config.json", "chat_template.jinja", "model-00001-of-00002.safetensors", "tokenizer.model"
    files |= dict.fromkeys((*stale, "LICENSE", "eval_config.json"), b"{}")
    pretrain("export", run.run.dir, "--push=lab/tiny")
    assert files.keys() == expected


@pytest.mark.parametrize(("kind", "options"), [("lora", []), ("lora", ["--merge"]), ("plain", [])])
def test_no_local_path_is_published(hub, copy_of, tmp_path, monkeypatch, kind, options):
    folder = copy_of(kind)
    monkeypatch.chdir("/")
    pretrain("export", folder, "--push=lab/tiny", *options)
    files = hub.repos["lab/tiny"].branches["main"]
    assert [name for name, content in files.items() if tmp_path.parent.name.encode() in content] == []
    (tmp_path / "download").mkdir()
    for name, content in files.items():
        (tmp_path / "download" / name).write_bytes(content)
    assert pretrain("verify", tmp_path / "download").endswith("is intact\n")


def test_a_damaged_milestone_is_not_pushed(hub, run, tmp_path):
    folder = shutil.copytree(run.run.dir, tmp_path / "run")
    with (folder / "exports/chck_100/model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"oops")
    status, _, err = call(["export", folder, "--push=lab/tiny"])
    assert (status, "does not match its checksum" in err, hub.repos["lab/tiny"].branches) == (1, True, {"main": {}})
