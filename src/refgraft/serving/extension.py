"""What refgraft's own commands add to each vLLM worker.

vLLM starts without a plugin that fails to load or is filtered out, but not without this module.
"""

from typing import Any

import torch

from refgraft.graft import Circuit
from refgraft.serving.plugin import GraftedWorker, register

register()


class Extension:
    refgraft: GraftedWorker

    def refgraft_set(self, circuits: list[tuple[int, list[Any]]]) -> None:
        self.refgraft.blocks.set({n: Circuit(*map(torch.tensor, parts)) for n, parts in circuits})
