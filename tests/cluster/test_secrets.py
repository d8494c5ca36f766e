"""`pretrain submit` stores no credential in a job script."""

import pytest
from commands import pretrain, refusal
from runs import TINY

SECRET = "made-up"


@pytest.fixture
def submit(tmp_path, corpus):
    return "submit", TINY, f"run.dir={tmp_path / 'run'}", f"data.sources.0.path={corpus}", "--dry-run"


@pytest.mark.parametrize(
    "word",
    [
        f"--setup=wandb login {SECRET}",
        f"--setup=wandb login --relogin {SECRET}",
        f"--setup=hf auth login --token {SECRET}",
        f"--setup=huggingface-cli login --token={SECRET}",
        f"--setup=export AZURE_STORAGE_ACCOUNT_KEY={SECRET}",
        f"--setup=export PGPASSWORD={SECRET}",
        f"--setup=export HFTOKEN={SECRET}",
        f"--setup=export AWS_SECRET_ACCESS_KEY=/{SECRET}",
        f"--setup=export DB_PASSWORD=-{SECRET}",
        f"--setup=docker login -u me -p {SECRET}",
        f"--setup=aws configure set aws_secret_access_key {SECRET}",
        f"--setup=echo {SECRET} | docker login --password-stdin",
        f"--setup=curl -H 'Authorization: Bearer {SECRET}' example.org",
        f"--setup=git clone https://{SECRET}@example.org/a.git",
        f"--directive=--export=ALL,DB_PASSWORD={SECRET}",
        f"model.config.token={SECRET}",
        f"data.sources.0.path=http://127.0.0.1:1/a.txt?code={SECRET}",
        f"data.decontaminate.0.path=http://127.0.0.1:1/a.txt?code={SECRET}",
    ],
)
def test_submit_refuses_what_would_put_a_secret_in_the_script(submit, word):
    message = refusal(*submit, word)
    assert "holds a secret" in message and SECRET not in message


def test_submit_allows_lines_that_only_fetch_a_secret_or_look_like_one(submit):
    lines = [
        'wandb login "$KEY"',
        "hf auth login --token $(cat ~/.hf)",
        "export SSH_KEY=~/.ssh/id",
        "wandb login --relogin",
        "source /etc/login.sh && mkdir -p logs",
        "export GOOGLE_APPLICATION_CREDENTIALS=keys/gcs.json CACHE_KEY=v2",
        "export WANDB_RUN_ID=" + "a1" * 16,
    ]
    lines += [
        "git checkout " + "0123abcd" * 5,
        "export NCCL_IB_PKEY=0x7fff SORT_KEY=name",
        "git clone https://$TOKEN@example.org/a",
    ]
    script = pretrain(*submit, "data.sources.0.end_token=null", *(f"--setup={line}" for line in lines))
    assert all(line in script for line in lines)


def test_a_line_that_only_fetches_a_secret_is_allowed(submit):
    lines = 'export HF_TOKEN="$(cat ~/token)"', "export TOKENIZERS_PARALLELISM=false HF_TOKEN_PATH=/keys/hf"
    text = pretrain(*submit, *(f"--setup={line}" for line in lines))
    assert all(line in text for line in lines)
