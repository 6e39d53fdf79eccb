"""Time some work and its baseline in turns, so that a drift in the machine's speed cancels."""

import random
import sys
from time import perf_counter
from unittest.mock import patch

import torch

from refgraft.engine.model import Model


def now():
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return perf_counter()


def interleaved(work, batches, share=0.5, *, whole=False):
    """The work's outcome, its seconds, and the seconds for all of the baseline's `batches`.

    Before each of the work's forward passes, batches run in random order until they have had
    `share` of the time. With `whole`, the rest run afterwards. Otherwise the seconds for a token of
    those that ran stand for all.
    """
    order, run = random.Random(0).sample(batches, len(batches)), Model.run
    seconds, tokens = [], []

    def run_a_batch():
        batch, before = order[len(seconds)], now()
        with torch.inference_mode():
            batch.run()
        seconds.append(now() - before)
        tokens.append(batch.tokens)

    def in_turn(*arguments, **named):
        while len(seconds) < len(order) and sum(seconds) < share * (now() - started):
            run_a_batch()
        return run(*arguments, **named)

    started = now()
    with patch.object(Model, "run", in_turn):
        outcome = work()
    own = now() - started - sum(seconds)
    while whole and len(seconds) < len(order):
        run_a_batch()
    print(f"{len(seconds)} of the baseline's {len(batches)} batches ran", file=sys.stderr)
    return outcome, own, sum(seconds) / sum(tokens) * sum(batch.tokens for batch in batches)
