import re
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
from bases import small_tokenizer
from corpora import corpus_of, write_jsonl
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from framework import UserError
from framework.data.encoder import Encoder


def test_threads_that_start_together_share_one_copy_of_the_tokenizer():
    def slow_copy(text):
        time.sleep(0.1)
        return Tokenizer.from_str(text)

    tokenizer = small_tokenizer()
    encoder = Encoder(tokenizer)
    with patch("framework.data.encoder.Tokenizer") as backend, ThreadPoolExecutor(4) as pool:
        backend.from_str.side_effect = slow_copy
        encoded = list(pool.map(lambda text: encoder.encode([text], special=False)[0], "abcd"))
    assert encoded == [tokenizer.encode(text) for text in "abcd"]
    assert backend.from_str.call_count == 1


def lossy_tokenizer(kind):
    vocabulary = {token: index for index, token in enumerate(["</s>", "<unk>", *"abc "])}
    model = models.BPE(vocabulary, [], unk_token="<unk>" if kind == "unknown" else None)
    backend = Tokenizer(model)
    backend.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", unk_token="<unk>")


@pytest.mark.parametrize("kind", ["unknown", "dropped"])
@pytest.mark.parametrize("columns", [{}, {"prompt": "q", "completion": "text", "template": "{prompt} {completion}"}])
def test_what_a_tokenizer_loses_is_counted_and_much_of_it_is_refused(tmp_path, caplog, kind, columns):
    def source(text, **settings):
        return {"path": write_jsonl(tmp_path / "a.jsonl", [{"q": "a", "text": text}] * 3), **columns, **settings}

    corpus_of(tmp_path, source("abc " * 20 + "x"), tok=lossy_tokenizer(kind), seq_len=100)
    assert re.search("(nknown tokens|haracters that the tokenizer drops): 3", caplog.text)
    with pytest.raises(UserError, match="the tokenizer has no tokens for"):
        corpus_of(tmp_path, source("abc xyz"), tok=lossy_tokenizer(kind))
    corpus_of(tmp_path, source("abc xyz", on_error="skip"), tok=lossy_tokenizer(kind))
