"""Calling `pretrain` in this process, and the small models that the commands' tests share."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout

import torch
from torch import nn

from framework.cli import main

OWN_MODULE = ("model.factory=commands:Bigram", "model.factory_args.width=12")


def call(arguments):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as leaving:
            return leaving.code, out.getvalue(), err.getvalue()


def pretrain(*arguments):
    """What the command prints."""
    status, out, err = call(arguments)
    assert status == 0, err
    return out


def figures(*arguments):
    return json.loads(pretrain(*arguments, "--json"))


def refusal(*arguments):
    """The message with which it refuses a user's mistake."""
    status, out, err = call(arguments)
    assert (status, out) == (2, ""), err
    return err


class Bigram(nn.Module):
    def __init__(self, vocab_size, width):
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocab_size, width), nn.Linear(width, vocab_size)
        self.register_buffer("scale", torch.rand(width))

    def forward(self, ids):
        return self.head(self.embedding(ids) * self.scale)
