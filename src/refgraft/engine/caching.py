"""Give a model a cache of prompts, with as much in it as passes a test against whole passes."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from refgraft.engine.devices import is_out_of_memory
from refgraft.engine.model import Model
from refgraft.engine.prompt_cache import PromptCache
from refgraft.engine.replay import Replay
from refgraft.engine.tokens import Encoded
from refgraft.errors import first_line

log = logging.getLogger(__name__)

_TEST_PROMPTS = ("One, two, three, four, five, six,", "One, two, and then a b c d e")


@contextmanager
def prompt_cache(model: Model, block: int, *, with_keys: bool) -> Iterator[PromptCache | None]:
    """None if no pass of this model can resume from that block."""
    if not model.fast_path.resumes or block >= model.depth - 1:
        yield None
        return
    keeps_keys = with_keys and _reply_sides_agree(model, block)
    with closing(PromptCache(model, block, keeps_keys=keeps_keys)) as cache:
        yield cache


@dataclass(frozen=True)
class _Stir:
    layers: tuple[int, ...]
    is_reply_side = True

    def __call__(self, _layer: int, hidden: Tensor) -> Tensor:
        return hidden + 0.25 * hidden.roll(1, -1)


def _reply_sides_agree(model: Model, block: int) -> bool:
    rows = [model.encoder.tokenise(text)[0] for text in _TEST_PROMPTS]
    if max(map(len, rows)) >= model.longest_shared:
        return False
    prompts = [Encoded(((*row, 0),), len(row), range(len(row) - 1, len(row))) for row in rows]

    def log_probs(replay: Replay) -> Tensor:
        readings = sorted(replay.read(_Stir((block,))), key=lambda reading: reading.index)
        values = torch.cat([reading.log_probs for reading in readings]).cpu()
        return values - values.mean(-1, keepdim=True)

    with closing(PromptCache(model, block, keeps_keys=True)) as cache:
        try:
            replay = Replay(model, prompts, cache=cache)
            whole, resumed = log_probs(replay), log_probs(replay)  # the first fills the cache
        except Exception as error:  # any other failure only means that it needs whole passes
            if isinstance(error, RuntimeError) and is_out_of_memory(error):
                raise
            log.debug("A pass over the reply's side raised: %s", first_line(error))
            return False
    tolerance = 0.1 if model.dtype.itemsize < 4 else 1e-3
    return bool((resumed - whole).norm() <= tolerance * whole.norm())
