import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

from bases import small_tokenizer
from tokenizers import Tokenizer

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
