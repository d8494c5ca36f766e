"""Faults that a test plants in one rank."""

import time

import torch.nn.functional as F


def slow_matmuls(seconds=0.02):
    linear = F.linear
    F.linear = lambda *arguments: (time.sleep(seconds), linear(*arguments))[1]


def wrong_matmuls():
    linear = F.linear

    def flawed(*arguments):
        result = linear(*arguments).clone()
        result.view(-1)[7] += 1
        return result

    F.linear = flawed


def wrong_attention():
    attend = F.scaled_dot_product_attention
    F.scaled_dot_product_attention = lambda *arguments, **named: 1.01 * attend(*arguments, **named)
