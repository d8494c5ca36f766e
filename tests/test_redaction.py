"""No credential is stored or printed, and no terminal escape in a user's text reaches the terminal."""

import json

import numpy as np
import pytest
from bases import small_tokenizer
from commands import call, figures, pretrain, refusal
from runs import TINY, log_of, train
from servers import serving

from framework import UserError, load_config

SECRET = "made-up"
ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b"


def assert_no_secret(folder, *outputs):
    assert [path for path in folder.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()] == []
    assert [output for output in outputs if SECRET in str(output)] == []


@pytest.mark.parametrize(
    ("name", "query"), [("a.jsonl", f"?jwt={SECRET}"), ("a.jsonl", f"?x=1&code={SECRET}"), ("a.bin", f"?{SECRET}")]
)
def test_a_urls_query_is_used_but_never_stored_or_printed(tiny, tmp_path, corpus, name, query):
    files = {
        "/a.jsonl": corpus.read_bytes() + b"broken\n",
        "/a.bin": np.arange(999, dtype=np.uint16).__mod__(100).tobytes(),
    }
    small_tokenizer().save_pretrained(tmp_path / "tokenizer")
    with serving(
        files, lambda number, request: 403 if SECRET not in request.path else 503 if number == 1 else None
    ) as server:
        source = {"path": f"{server.url}/{name}{query}"} | ({"on_error": "skip"} if name == "a.jsonl" else {})
        settings = (
            f"data.sources=[{json.dumps(source)}]",
            f"data.cache_dir={tmp_path / 'cache'}",
            f"tokenizer.pretrained={tmp_path / 'tokenizer'}",
        )
        arguments = TINY, f"run.dir={tmp_path / 'run'}", *settings
        outputs = [call(["run", *arguments, f"run.stop_after_step={stop}"]) for stop in (2, "null")]
        outputs += [call(["plan", *arguments]), call(["report", tmp_path / "run"])]
        if name == "a.jsonl":  # The run's own config no longer has the query, so the tokens come from the store.
            outputs.append(call(["eval", tmp_path / "run"]))
            assert "300 documents" in log_of(tiny())
        assert [status for status, _, _ in outputs] == [0] * len(outputs), outputs
        outputs.append(
            refusal(
                "run", *arguments, "run.dir=" + str(tmp_path / "gone"), f"data.sources.0.path={server.url}/gone{query}"
            )
        )
    assert_no_secret(tmp_path, *outputs)


@pytest.mark.parametrize("user", [f"me:{SECRET}/x", f"me:12/{SECRET}", f"me:{SECRET}@x", f"me:a?{SECRET}", SECRET])
def test_a_password_in_a_url_is_refused_and_not_repeated(user):
    with pytest.raises(UserError, match="holds a credential") as refused:
        load_config("demo", [f"data.sources.0.path=https://{user}@example.org/a.txt"])
    assert SECRET not in str(refused.value)


@pytest.mark.parametrize(
    "path",
    [
        "http://minio:9000/a@b/c.txt",
        "hf://datasets/a/b@main/c.txt",
        "abfs://box@account/a",
        "s3://b/part-?.txt",
        "s3://b/part-?-lang=en.txt",
        "file:///a/b?c=d.txt",
    ],
)
def test_a_url_without_a_secret_is_stored_as_it_is(path):
    assert (
        load_config("demo", [f"data.sources.0.path={path}"]).model_dump(mode="json")["data"]["sources"][0]["path"]
        == path
    )


def test_a_redirects_signature_is_not_in_the_error(tmp_path, corpus):
    with serving(
        {"/a.jsonl": corpus.read_bytes()}, lambda _, request: 403 if "Range" in request.headers else None
    ) as server:
        source = f"data.sources.0.path={server.url}/signed/a.jsonl"
        status, *output = call(["run", TINY, f"run.dir={tmp_path / 'run'}", source])
    assert status == 2 and "403" in output[1]
    assert_no_secret(tmp_path, *output)


def build(vocab_size, api_key=None, pad_token=None):
    from commands import Bigram

    return Bigram(vocab_size, 4)


@pytest.mark.parametrize(
    "settings",
    [
        [f"model.config.token={SECRET}"],
        [f"model.overrides.use_auth_token={SECRET}"],
        [f"model.config.unheard_of={SECRET}-4fK9zQ2mX7pL0aB3cD5eG8hJ1"],
        ["model.factory=test_redaction:build", f"model.factory_args={{api_key: {SECRET}, pad_token: <pad>}}"],
    ],
)
def test_a_credential_among_a_models_settings_is_never_stored(tiny, tmp_path, settings):
    train(tiny("run", *settings, "run.stop_after_step=1"))
    train(config := tiny("run", *settings, "train.duration=2"))
    again = settings[1:]
    if again:
        assert "model.factory_args.api_key looked like a credential" in refusal("eval", config.run.dir)
    assert_no_secret(tmp_path, pretrain("report", config.run.dir), figures("eval", config.run.dir, *again))
    assert ("<pad>" in (config.run.dir / "config.yaml").read_text()) == ("<pad>" in settings[-1])


def test_a_factorys_ordinary_arguments_are_stored():
    arguments = {"pool_token": "first", "mask_token": "MASK", "dataset_id": "a1" * 16}
    config = load_config("demo", ["model.config=null", "model.factory=a:b", f"model.factory_args={arguments}"])
    assert config.model_dump(mode="json")["model"]["factory_args"] == arguments


def test_terminal_escapes_in_a_corpus_or_its_name_are_printed_escaped(tmp_path):
    path = tmp_path / f"a{ESCAPES}.jsonl"
    path.write_text((json.dumps({"text": f"{ESCAPES} and more"}) + "\n") * 50 + "broken\n")
    arguments = (
        TINY,
        f"run.dir={tmp_path / 'run'}",
        f"data.sources.0.path={path}",
        f"data.sources.0.name={ESCAPES}",
    )
    skip = "data.sources.0.on_error=skip"
    commands = [["prepare"], ["inspect", skip, "--step=1"], ["plan", skip], ["run", skip, "train.duration=1"]]
    outputs = ["".join(call([command, *arguments, *rest])[1:]) for command, *rest in commands]
    outputs += [(tmp_path / "run/train.log").read_text(), pretrain("verify", tmp_path / "run")]
    assert all("\\x1b[2J" in output and not set("\x1b\x07\x9b") & set(output) for output in outputs)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("stop_token", text) for text in ("### Human:", "Question: ", "。")),
        *(("head", text) for text in ("Qwen2ForSequenceClassification", "lab.heads.Gemma3ForConditionalGeneration")),
    ],
)
def test_a_prompts_text_and_a_classs_name_are_no_secrets(name, value):
    settings = {"model": {"factory": "a:b", "factory_args": {name: value}}}
    assert load_config(settings).model_dump(mode="json")["model"]["factory_args"] == {name: value}
