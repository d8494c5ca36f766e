"""A service's passing failure is an outage, by that service's own errors, and a bug of ours is none."""

import errno
import os
import shutil
import time

import numpy as np
import pytest
from commands import call, figures
from corpora import corpus_of, documents, encoded, flat, stored, write_jsonl
from hub_server import TOKEN, serving_hub
from huggingface_hub import HfApi
from runs import TINY, saved_steps, train

from framework.system.errors import OutageError, UserError
from framework.system.remote import locate
from framework.system.retry import io_failure, retry


def s3_error(status, code):
    return lambda request: (status, f"<Error><Code>{code}</Code><Message>Made up</Message></Error>")


@pytest.mark.parametrize(
    "code",
    [
        "ExpiredToken",
        *(pytest.param(code, marks=pytest.mark.matrix) for code in ("TokenRefreshRequired", "RequestTimeout")),
    ],
)
def test_a_job_whose_token_has_expired_trains_from_its_disk_and_ends_to_be_requeued(tiny, s3, corpus, code):
    mirror = f"checkpoint.mirror={s3.url}/run"
    train(config := tiny("run", mirror, "run.stop_after_step=4"))
    s3.fault = s3_error(400, code)
    status, _, err = call(["run", TINY, f"run.dir={config.run.dir}", f"data.sources.0.path={corpus}", mirror])
    assert (status, saved_steps(config), figures("status", config.run.dir)["state"]) == (1, [4, 8], "failed")
    assert "expired" in err or "idle" in err
    s3.fault = lambda request: None
    train(tiny("run", mirror))
    assert "final/training.json" in s3.names(f"{s3.url}/run")


class HttpError(Exception):
    """As gcsfs's, which has the status in `code`."""

    def __init__(self, code):
        self.code = code


@pytest.mark.parametrize(
    ("code", "raised"), [(429, OutageError), (503, OutageError), (408, OutageError), (401, HttpError)]
)
def test_the_status_in_an_error_of_gcs_decides(code, raised):
    def work():
        raise HttpError(code)

    with pytest.raises(raised, match=None if raised is HttpError else f"status {code}"):
        retry(work, "read gs://bucket")


def test_a_bulk_delete_that_s3_refuses_key_by_key_is_reported(s3):
    s3.put(f"{s3.url}/folder/a", b"1")
    refused = "<DeleteResult><Error><Key>folder/a</Key><Code>AccessDenied</Code></Error></DeleteResult>"
    s3.fault = lambda request: (200, refused) if request.method == "POST" else None
    with pytest.raises(UserError, match="may delete objects"):
        locate(f"{s3.url}/folder").remove()


@pytest.mark.parametrize("failures", [2, 10**6])
def test_a_file_that_nfs_holds_on_to_ends_no_job(tiny, monkeypatch, failures):
    rmtree, left = shutil.rmtree, [failures]

    def held(path, *arguments, **options):
        if ".step-00000004." in str(path) and left[0] and not options.get("ignore_errors"):
            left[0] -= 1
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), str(path))
        rmtree(path, *arguments, **options)

    monkeypatch.setattr(shutil, "rmtree", held)
    train(config := tiny("run", "checkpoint.keep=1"))
    assert saved_steps(config) == [8] and left[0] < failures
    assert len(os.listdir(config.run.dir / "checkpoints")) == (2 if left[0] else 1)


@pytest.mark.parametrize("headers", [{"RateLimit": '"api";r=0;t=280'}, {"Retry-After": "280"}])
def test_the_end_of_the_hubs_window_is_waited_for(monkeypatch, headers):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    with serving_hub() as hub:
        hub.fault = lambda request: (429, headers) if sum(waits) < 280 else None
        retry(lambda: HfApi(hub.url, TOKEN).create_repo("lab/tiny"), "make a repository")
    assert list(hub.repos) == ["lab/tiny"] and sum(waits) < 300


@pytest.mark.parametrize("bug", [lambda: {}["lr"], lambda: None + 1, lambda: int("lr")])
def test_a_bug_in_handling_a_timeout_keeps_its_traceback(bug):
    def work():
        try:
            raise TimeoutError(errno.ETIMEDOUT, "timed out")
        except TimeoutError:
            bug()

    with pytest.raises((KeyError, TypeError, ValueError)) as raised:
        retry(work, "read")
    assert io_failure(raised.value) is None


@pytest.mark.parametrize(("suffix", "pattern"), [("jsonl", ""), ("jsonl", "/*/*.jsonl"), ("bin", "")])
def test_a_prepared_corpus_of_many_files_in_a_bucket_costs_a_few_listings(s3, tmp_path, suffix, pattern):
    texts = documents(40)
    for index, text in enumerate(texts):
        content = write_jsonl(tmp_path / "one", [text]).read_bytes()
        content = content if suffix == "jsonl" else np.array(flat(encoded([text])), "<u2").tobytes()
        s3.put(f"{s3.url}/text/{index // 20}/{index:02}.{suffix}", content)
    assert flat(stored(corpus_of(tmp_path, f"{s3.url}/text{pattern}"))) == flat(encoded(texts))
    s3.requests.clear()
    corpus_of(tmp_path, f"{s3.url}/text{pattern}")
    assert len(s3.requests) < 15
