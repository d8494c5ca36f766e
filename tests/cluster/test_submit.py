"""What `pretrain submit` checks and writes. None of this needs a scheduler."""

import os
import shutil
import subprocess
import sys

import pytest
from commands import figures, pretrain, refusal
from lab import script
from runs import ROOT, TINY, tiny_config, train

from framework import load_config

AWKWARD = """a b'c"d $HOME $(touch oops) `touch oops` \\n * #\nnext"""


@pytest.fixture
def submit(tmp_path, corpus, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = TINY, "run.dir=run", f"data.sources.0.path={corpus}"
    return lambda *words, call=pretrain: call("submit", *config, *words)


def test_every_script_passes_shellcheck(submit, tmp_path, fake_bin):
    if not shutil.which("shellcheck"):
        (pytest.fail if os.environ.get("PRETRAIN_REQUIRE_CLUSTER") == "1" else pytest.skip)("needs shellcheck")
    for scheduler, command, answer in [("slurm", "sbatch", "1"), ("pbs", "qsub", "1.x"), ("lsf", "bsub", "Job <1>")]:
        script(fake_bin / command, f"echo '{answer}'")
        submit(f"--scheduler={scheduler}", f"run.dir={scheduler}", "--prepare", "--setup=module load cuda")
        submit(f"--scheduler={scheduler}", f"run.dir={scheduler}", "--doctor")
    scripts = [*(ROOT / "launch").glob("*.sh"), *tmp_path.glob("*/*.sh")]
    assert len(scripts) == 13
    checked = subprocess.run(["shellcheck", *scripts], capture_output=True, text=True, timeout=120)
    assert not checked.returncode, checked.stdout


@pytest.mark.parametrize(
    ("scheduler", "directives"),
    [
        (
            "slurm",
            "--mem=35G|--nodes=3|--gpus-per-node=2|--cpus-per-task=8|--time=36:00:00|--partition=big|--account=us|-x y",
        ),
        ("pbs", "-l select=3:ncpus=8:mpiprocs=2:ngpus=2:mem=35gb|-l walltime=36:00:00|-q big|-A us|-x y"),
        (
            "lsf",
            '-R "rusage[mem=35GB/host]"|-n 24|-R "span[ptile=8]"|'
            '-gpu "num=2:j_exclusive=yes"|-W 36:00|-q big|-P us|-x y',
        ),
    ],
)
def test_a_dry_run_prints_the_directives_and_writes_nothing(submit, tmp_path, monkeypatch, scheduler, directives):
    monkeypatch.setenv("PRETRAIN_CACHE", str(tmp_path / "cache"))
    options = "--nodes=3", "--gpus-per-node=2", "--time=1-12:00:00", "--partition=big", "--account=us"
    text = submit(f"--scheduler={scheduler}", *options, "--directive=-x y", "--dry-run")
    header = text.partition("\nset -e")[0].splitlines()
    assert header[0] == "#!/bin/bash"
    assert {line.partition(" ")[2] for line in header} >= set(directives.split("|"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("directive", ["--mem=0", "--mem-per-gpu 100G"])
def test_a_directive_for_memory_takes_the_place_of_the_estimate(submit, directive):
    lines = submit(f"--directive={directive}", "--dry-run").splitlines()
    assert [line for line in lines if "--mem" in line] == [f"#SBATCH {directive}"]


def test_a_job_asks_for_the_host_memory_of_its_plan_which_counts_offloaded_state(submit, tmp_path, corpus):
    model = ["model.config={model_type: llama, vocab_size: 65536}", "train.global_batch_size=8", "train.precision=bf16"]
    asked = []
    for engine in ("train.deepspeed=zero3", "train.deepspeed=zero3_offload"):
        script = submit(*model, engine, "--gpus-per-node=8", "--dry-run")
        plan = figures("plan", TINY, f"data.sources.0.path={corpus}", *model, engine, "--gpus=8", "--gpu-type=H100")
        asked.append(-(-plan["node_bytes"] // 2**30))
        assert f"#SBATCH --mem={asked[-1]}G" in script
    assert asked[1] - asked[0] > 18 * plan["parameters"] / 2**30


def what_the_job_runs(text, tmp_path, fake_bin):
    """The config that a script passes to the trainer, and the folder in which it starts the trainer."""
    python = script(fake_bin / "python", f'printf "%s\\0" "$PWD" "$@" >{tmp_path}/words')
    script(fake_bin / "scontrol", "echo localhost")
    (tmp_path / "nodes").write_text("localhost\n")
    env = os.environ | {"PBS_NODEFILE": str(tmp_path / "nodes"), "LSB_MCPU_HOSTS": "localhost 4", "SLURM_JOB_ID": "1"}
    subprocess.run(["bash", "-c", text.replace(sys.executable, str(python))], cwd="/", env=env, check=True, timeout=60)
    folder, _, _, _, source, *words = (tmp_path / "words").read_text().split("\0")
    overrides = words[: next(index for index, word in enumerate(words) if word.startswith("--"))]
    return load_config(source, overrides), folder


@pytest.mark.parametrize("scheduler", ["slurm", "pbs", "lsf"])
def test_paths_and_overrides_are_not_interpreted_by_the_shell(submit, tmp_path, fake_bin, monkeypatch, scheduler):
    (here := tmp_path / AWKWARD).mkdir()
    monkeypatch.chdir(here)
    text = submit(f"--scheduler={scheduler}", f"run.dir={AWKWARD}", f"eval.prompts.0={AWKWARD}", "--dry-run")
    config, folder = what_the_job_runs(text, tmp_path, fake_bin)
    assert (str(config.run.dir), config.eval.prompts, folder) == (AWKWARD, (AWKWARD,), str(here))
    assert not list(tmp_path.rglob("oops"))


@pytest.mark.parametrize(
    ("scheduler", "own", "seconds"), [("pbs", "null", 6600), ("lsf", "9h", 6600), ("pbs", "1h", 3600)]
)
def test_without_a_warning_the_run_stops_itself_before_the_limit(submit, tmp_path, fake_bin, scheduler, own, seconds):
    text = submit(f"--scheduler={scheduler}", f"run.time_limit={own}", "--time=2h", "--dry-run")
    assert what_the_job_runs(text, tmp_path, fake_bin)[0].run.time_limit.seconds == seconds


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["optimizer.lrr=1"], "unknown key 'lrr'"),
        (["--nodes=2", "--gpus-per-node=2"], "which 4 ranks cannot share evenly"),
        (["--nodes=2", "train.micro_batch_size=2"], "does not divide each rank's 3 sequences"),
        (["data.sources.0.path=gone.txt"], "gone.txt"),
        (["data.sources.0.column=body"], "body"),
        (["data.decontaminate=[{path: no-questions.jsonl}]"], "no-questions.jsonl"),
        (["model.config.model_type=lama"], "Did you mean 'llama'"),
        (["model.config.max_position_embeddings=8"], "the model's context is 8"),
        (["tokenizer.pretrained=./gone"], "tokenizer.pretrained: './gone' does not exist"),
        (["train.deepspeed=zero9"], "'zero9' is neither a file"),
        (["run.init_from=gone"], "run.init_from: gone does not exist"),
        (["--time=12:00"], "--time is '12:00'"),
        (["--partition=a b"], "--partition"),
        (["--directive=--qos=high\nrm x"], "is not a directive"),
        (["--scheduler=pbs", "--retries=1"], "only a Slurm job requeues"),
        (["--prepare-directive=--qos=low"], "needs --prepare"),
        (["--setup=export HF_TOKEN=made-up"], "holds a secret (HF_TOKEN)"),
        (["--setup=login made-up-for-this-test"], "holds a secret (WANDB_API_KEY)"),
        (["--setup=export https_proxy=http://me:made-up@proxy"], "a password in a URL"),
    ],
)
def test_a_mistake_is_found_before_anything_is_written_or_queued(
    submit, tmp_path, fake_bin, monkeypatch, words, message
):
    monkeypatch.setenv("WANDB_API_KEY", "made-up-for-this-test")
    for command in ("sbatch", "qsub"):
        script(fake_bin / command, f"touch {tmp_path}/queued; echo 1")
    output = submit(*words, call=refusal)
    assert message in output
    assert "made-up" not in output
    assert [path.name for path in tmp_path.iterdir()] == ["bin"]


@pytest.mark.parametrize(
    ("scheduler", "submits", "dependency", "asks"),
    [
        ("pbs", ("qsub", "$n.server"), "-W depend=afterok:1.server", ("qstat", "Job Id: 2\n    job_state = H")),
        ("lsf", ("bsub", "Job <$n> is submitted to queue <normal>."), "-w done(1) -ti", ("bjobs", "PEND")),
    ],
)
def test_training_waits_for_the_tokenizing_job(submit, tmp_path, fake_bin, scheduler, submits, dependency, asks):
    script(fake_bin / submits[0], f'echo "$*" >>calls; n=$(grep -c "" calls); cat >"got-$n"; echo "{submits[1]}"')
    script(fake_bin / asks[0], f"echo '{asks[1]}'")
    submit(f"--scheduler={scheduler}", "--nodes=3", "--gpus-per-node=2", "--partition=gpus", "--prepare")
    first, second = ((tmp_path / "run" / name).read_text() for name in ("got-1", "got-2"))
    assert (tmp_path / "run/calls").read_text().splitlines() == ["", dependency]
    assert "framework prepare" in first
    assert "gpu" not in first.partition("set -e")[0]
    assert second == (tmp_path / "run/job.sh").read_text()
    assert figures("status", "run")["state"] == "queued"


def test_a_queued_job_keeps_the_config_that_was_submitted(tmp_path, fake_bin, corpus):
    script(fake_bin / "sbatch", "echo 1")
    source = shutil.copy(TINY, tmp_path / "mine.yaml")
    pretrain("submit", source, f"run.dir={tmp_path}/run", f"data.sources.0.path={corpus}")
    source.write_text("train: {duration: 99}")
    config, _ = what_the_job_runs((tmp_path / "run/job.sh").read_text(), tmp_path, fake_bin)
    assert config.train.duration.amount == 8


@pytest.mark.parametrize("scheduler", ["lsf", "pbs", "slurm"])
def test_a_line_break_in_an_override_starts_no_line_of_the_script(submit, scheduler):
    override = "tokenizer.chat_template=a\n#BSUB -q other\r\n'\\é\x1b]0;title\x07\x1b[2J\x9b"
    text = submit(f"--scheduler={scheduler}", override, "--dry-run")
    assert "\n#BSUB -q" not in text and "\x1b" not in text
    arguments = text[text.index("arguments=(") :].partition("\n)\n")[0]
    shown = subprocess.run(
        ["bash", "-c", f'{arguments}\n); printf %s "${{arguments[3]}}"'], capture_output=True, timeout=60
    )
    assert shown.stdout.decode() == override


def test_a_model_that_the_job_could_not_resume_is_refused_before_it_waits(submit, corpus, tmp_path):
    train(tiny_config(tmp_path / "run", corpus, "run.stop_after_step=1"))
    assert "#SBATCH" in submit("--dry-run")
    assert "hidden_size" in submit("--dry-run", "model.config.hidden_size=24", call=refusal)


def test_a_factory_that_ties_one_new_parameter_twice_is_described_as_the_job_builds_it(submit, corpus, tmp_path):
    (tmp_path / "tied.py").write_text(
        "import torch\n"
        "def build(vocab_size):\n"
        "    model = torch.nn.Sequential(torch.nn.Embedding(vocab_size, 4), torch.nn.Linear(4, vocab_size))\n"
        "    model[0].weight = model[1].weight = torch.nn.Parameter(torch.randn(vocab_size, 4))\n"
        "    return model\n"
    )
    keys = ["model={factory: tied.py:build}"]
    train(tiny_config(tmp_path / "run", corpus, *keys, "run.stop_after_step=1"))
    assert "#SBATCH" in submit("--dry-run", *keys)
