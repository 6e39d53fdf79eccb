"""vLLM's plugin. Each worker grafts the blocks that it holds, and proves it before it serves.

It acts only if vLLM's `additional_config` has `{"refgraft": {"graft": PATH}}`.
"""

import inspect
import logging
from collections.abc import Callable, Mapping
from functools import cache, wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from refgraft._util.files import file_sha256
from refgraft._util.swapping import shadowed
from refgraft.errors import InputError, RefgraftError
from refgraft.graft import Circuit, Graft, circuits_of, graft_file, require_every_position

log = logging.getLogger("vllm.refgraft")  # vLLM shows only its own loggers

KEY = "refgraft"
# In place of a graft: every block is hooked, and `Extension.refgraft_set` says what they do.
SET_BY_CALLS = {"circuits": "set by calls"}
_PROOF_TOKENS = 8

_PUSH = 1e4  # large beside a residual, and within float16's range
_OVER_NOISE = 4

# Their blocks return (hidden, residual), and the sum is what transformers' block returns. Others
# may return the same pair with another meaning, so each is compared with transformers in a test.
ARCHITECTURES = (
    "Gemma2ForCausalLM",
    "Gemma3ForCausalLM",
    "Gemma3ForConditionalGeneration",
    "LlamaForCausalLM",
    "MistralForCausalLM",
    "MixtralForCausalLM",
    "Phi3ForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
    "Qwen3MoeForCausalLM",
)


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


def require_readable(architecture: str) -> None:
    if architecture not in ARCHITECTURES:
        raise InputError(
            f"{architecture} cannot be grafted in vLLM, because refgraft cannot read its blocks' "
            f"outputs there. It can read {', '.join(ARCHITECTURES)}."
        )


class HookedBlocks:
    """Circuits live in buffers and are changed in place, so that compiled graphs see them."""

    def __init__(self, blocks: Mapping[int, nn.Module], width: int) -> None:
        self._blocks, self._width = blocks, width
        for block in blocks.values():
            device = next(block.parameters()).device
            for name, size in zip(Circuit._fields, (width, 1, width), strict=True):
                zeros = torch.zeros(size, dtype=torch.float32, device=device)
                block.register_buffer(f"refgraft_{name}", zeros, persistent=False)
            block.register_forward_hook(_edit_output)

    def set(self, circuits: Mapping[int, Circuit]) -> None:
        """Blocks that have no circuit pass their output on unchanged."""
        nothing = Circuit(*torch.zeros(3))
        for layer, block in self._blocks.items():
            for buffer, value in zip(_buffers_of(block), circuits.get(layer, nothing), strict=True):
                buffer.copy_(value)

    def prove(self, run: Callable[[], Tensor]) -> None:
        """Pushing each block's target must move the output of `run`, by more than a rerun does."""
        self.set({})
        plain = run()
        noise = (run() - plain).abs().max()
        spread = torch.full((self._width,), self._width**-0.5)
        for layer in self._blocks:
            self.set({layer: Circuit(spread, torch.tensor(_PUSH), spread)})
            if not (run() - plain).abs().max() > _OVER_NOISE * noise:
                raise RefgraftError(
                    f"The graft does not act at block {layer}, so vLLM would run the plain model. "
                    "If the model is compiled, try vLLM's enforce-eager option."
                )
        self.set({})


def _buffers_of(block: nn.Module) -> Circuit:
    return Circuit(*(block.get_buffer(f"refgraft_{name}") for name in Circuit._fields))


def _edit_output(block: Any, _inputs: Any, output: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    hidden, residual = output
    precise = hidden.float()  # a 16-bit sum over the width would miss the target
    coordinate = ((precise + residual) * block.refgraft_direction).sum(-1, keepdim=True)
    shortfall = block.refgraft_target - coordinate
    return torch.addcmul(precise, shortfall, block.refgraft_along).to(hidden.dtype), residual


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
        """What the runner returns. A replayed CUDA graph calls no module, and so fires no hook."""
        runner, passed_on = self._worker.model_runner, list[Any]()
        execute = runner.execute_model

        def noting(*arguments: Any, **named: Any) -> Any:
            passed_on.append(execute(*arguments, **named))
            return passed_on[-1]

        # The older runner would skip attention, and leave its output uninitialised.
        takes = inspect.signature(runner._dummy_run).parameters
        options = {"force_attention": True} if "force_attention" in takes else {}
        with shadowed(runner, "execute_model", noting):
            output, _ = runner._dummy_run(_PROOF_TOKENS, skip_eplb=True, **options)
        if output is None:  # the newer runner's, in a pipeline stage that is not the last
            output = passed_on[-1]
        hidden: Tensor = output if isinstance(output, Tensor) else output["hidden_states"]
        return hidden.to(torch.float32, copy=True)  # a graph writes to one buffer every time


def _graft_in(settings: Any) -> Graft:
    if not isinstance(settings, dict) or settings.keys() - {"sha256"} != {"graft"}:
        raise InputError(f'vLLM\'s additional config must have {{"{KEY}": {{"graft": PATH}}}}.')
    graft, digest = Graft.load(settings["graft"]), file_sha256(graft_file(Path(settings["graft"])))
    # vLLM's compile cache is keyed by these settings, so this keys it by the graft.
    if settings.setdefault("sha256", digest) != digest:
        raise InputError(f"{settings['graft']} is not the graft that the server was started with.")
    if not graft.layers:
        raise InputError(f"{settings['graft']} grafts no block.")
    require_every_position(graft, "vLLM")
    return graft
