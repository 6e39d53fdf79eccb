"""Time some work and its baseline in turns, so that a drift in the machine's speed cancels."""

import random
from time import perf_counter
from unittest.mock import patch

import torch

from refgraft.engine.model import Model


def now():
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return perf_counter()


def interleaved(work, batches, share=0.5):
    """The work's outcome, its seconds, and the seconds for all of the baseline's `batches`.

    Before each of the work's forward passes, batches run until they have had `share` of the time.
    They come in random order, and their seconds for a token stand for those of all the batches.
    """
    order, run = random.Random(0).sample(batches, len(batches)), Model.run
    seconds, tokens = [], []

    def in_turn(*arguments, **named):
        while sum(seconds) < share * (now() - started):
            batch, before = order[len(seconds) % len(order)], now()
            with torch.inference_mode():
                batch.run()
            seconds.append(now() - before)
            tokens.append(batch.tokens)
        return run(*arguments, **named)

    started = now()
    with patch.object(Model, "run", in_turn):
        outcome = work()
    own, whole = now() - started - sum(seconds), sum(batch.tokens for batch in batches)
    print(f"{len(seconds)} runs of the baseline's {len(batches)} batches")
    return outcome, own, sum(seconds) / sum(tokens) * whole
