"""vLLM's plugin. Each worker grafts the blocks that it holds, and proves it before it serves.

It acts only if vLLM's `additional_config` has `{"refgraft": {"graft": PATH}}`.
"""

import inspect
import logging
from functools import cache, wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from refgraft._util.digests import file_sha256
from refgraft.errors import InputError, RefgraftError
from refgraft.graft import Graft, circuits_of, graft_file
from refgraft.serving.architectures import require_readable
from refgraft.serving.hooks import HookedBlocks

log = logging.getLogger("vllm.refgraft")  # vLLM shows only its own loggers

KEY = "refgraft"
# In place of a graft: every block is hooked, and `Extension.refgraft_set` says what they do.
SET_BY_CALLS = {"circuits": "set by calls"}
_PROOF_TOKENS = 8


@cache
def register() -> None:
    """vLLM has no hook for a loaded model, so each worker's own methods are wrapped."""
    from vllm.v1.worker.worker_base import WorkerBase

    initialise = WorkerBase.__init__

    @wraps(initialise)
    def initialise_and_graft(worker: Any, *arguments: Any, **named: Any) -> None:
        initialise(worker, *arguments, **named)
        config = worker.vllm_config.additional_config
        if isinstance(config, dict) and KEY in config:
            worker.refgraft = GraftedWorker(worker, config[KEY])

    WorkerBase.__init__ = initialise_and_graft


class GraftedWorker:
    blocks: HookedBlocks

    def __init__(self, worker: Any, settings: dict[str, str]) -> None:
        self._worker = worker
        self._graft = None if settings == SET_BY_CALLS else _graft_in(settings)
        config = worker.model_config.hf_text_config
        self._depth, self._width = config.num_hidden_layers, config.hidden_size
        if self._graft:
            self._graft.axis.check_fits(self._depth, self._width)
        self._follow("load_model", self._hook)
        self._follow("compile_or_warm_up_model", self._prove)

    def _follow(self, method: str, step: Any) -> None:
        original = getattr(self._worker, method)

        def followed(*arguments: Any, **named: Any) -> Any:
            result = original(*arguments, **named)
            step()
            return result

        setattr(self._worker, method, followed)

    def _hook(self) -> None:
        model = self._worker.get_model()
        require_readable(type(model).__name__)
        decoder = getattr(model, "language_model", model).model
        held = range(decoder.start_layer, decoder.end_layer)  # a pipeline stage has only some
        self._layers = [n for n in held if self._graft is None or n in self._graft.layers]
        self.blocks = HookedBlocks({n: decoder.layers[n] for n in self._layers}, self._width)

    def _prove(self) -> None:
        self.blocks.prove(self._dummy_output)
        self.blocks.set(circuits_of(self._graft))
        log.info("refgraft acts at blocks %s in worker %d.", self._layers, self._worker.rank)

    def _dummy_output(self) -> Tensor:
        """From the model as requests will run it, compiled or not."""
        runner, seen = self._worker.model_runner, list[Tensor]()

        def look(_model: Any, _inputs: Any, output: Any) -> None:
            seen.append((output if isinstance(output, Tensor) else output["hidden_states"]).float())

        # The older runner would skip attention, and leave its output uninitialised.
        takes = inspect.signature(runner._dummy_run).parameters
        options = {"force_attention": True} if "force_attention" in takes else {}
        with self._worker.get_model().register_forward_hook(look):
            runner._dummy_run(_PROOF_TOKENS, skip_eplb=True, **options)
        if not seen:
            raise RefgraftError(
                "The graft cannot be shown to act in this configuration; try vLLM's enforce-eager "
                "option."
            )
        return torch.cat(seen)


def _graft_in(settings: Any) -> Graft:
    if not isinstance(settings, dict) or settings.keys() - {"sha256"} != {"graft"}:
        raise InputError(f'vLLM\'s additional config must have {{"{KEY}": {{"graft": PATH}}}}.')
    graft, digest = Graft.load(settings["graft"]), file_sha256(graft_file(Path(settings["graft"])))
    # vLLM's compile cache is keyed by these settings, so this keys it by the graft.
    if settings.setdefault("sha256", digest) != digest:
        raise InputError(f"{settings['graft']} is not the graft that the server was started with.")
    if not graft.layers:
        raise InputError(f"{settings['graft']} grafts no block.")
    return graft
