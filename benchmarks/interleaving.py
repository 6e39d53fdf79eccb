"""Time some work and its baseline in turns, so that a drift in the machine's speed cancels."""

from time import perf_counter
from unittest.mock import patch

import torch

from refgraft.engine.model import Model


def now():
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return perf_counter()


def interleaved(work, batches):
    """The work's outcome, its seconds, and the seconds for all of the baseline's `batches`.

    Before each of the work's forward passes, batches run until the two have had as much time.
    """
    spent, run = [[] for _ in batches], Model.run

    def baseline_seconds():
        return sum(map(sum, spent))

    def next_batch():
        number, before = sum(map(len, spent)) % len(batches), now()
        with torch.inference_mode():
            batches[number]()
        spent[number].append(now() - before)

    def in_turn(*arguments, **named):
        while 2 * baseline_seconds() < now() - started:
            next_batch()
        return run(*arguments, **named)

    started = now()
    with patch.object(Model, "run", in_turn):
        outcome = work()
    own = now() - started - baseline_seconds()
    while not spent[-1]:
        next_batch()
    return outcome, own, sum(sum(each) / len(each) for each in spent)
