"""A model's weights and tokenizer, and the one place where a forward pass is run."""

import gc
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from refgraft.blocks import Edit, find_blocks, hooked, text_config
from refgraft.engine import devices, shortcuts
from refgraft.engine.fast_path import SelfTest, longest_shared, takes_4d_mask
from refgraft.engine.gradients import checkpointed, evaluating, gap_in_gradients
from refgraft.engine.packing import Pack
from refgraft.engine.private import can_prepack, execution_device
from refgraft.engine.sampling import OtherEngine
from refgraft.engine.shortcuts import Hook, Resume
from refgraft.engine.tokens import Encoder
from refgraft.errors import InputError
from refgraft.results.records import FastPath, ModelRecord


class _StopPass(Exception):
    """Ends a forward pass early."""


class _Weights(NamedTuple):
    module: Any
    blocks: list[nn.Module]
    head: nn.Module


class Model:
    """A causal language model, ready to audit.

    Wrap one that is already in memory with `Model(hf_model, tokenizer)`: its weights, mode and
    hooks are left as they were. `refgraft.load` also merges adapters.

    `owns_module` promises that nothing else refers to the module. On a CPU its linear weights are
    then kept prepacked, until a caller asks for `module`, `blocks` or `ordinary_weights`.
    """

    def __init__(
        self,
        module: Any,
        tokenizer: Any,
        *,
        record: ModelRecord | None = None,
        owns_module: bool = False,
    ) -> None:
        self.tokenizer = tokenizer
        self._weights: _Weights | Callable[[], Model] = _Weights(
            module, find_blocks(module), module.get_output_embeddings()
        )
        self.engine: OtherEngine | None = None  # such as vLLM, to generate in its place
        if self._head is None:
            raise InputError(f"{type(module).__name__} has no language-model head to score with.")
        adapters = getattr(module, "peft_config", {}).values()
        if record is None and any(getattr(a, "alora_invocation_tokens", None) for a in adapters):
            raise InputError("An activated LoRA cannot be wrapped; load it with refgraft.load.")
        config = self._config = text_config(module)
        self.depth, self.width = len(self._blocks), int(config.hidden_size)
        self.device = execution_device(module.get_input_embeddings())
        self.dtype: torch.dtype = module.dtype
        self.encoder = Encoder(tokenizer, context_length(config))
        self.pack_tokens = devices.pack_tokens(self.device, self.width)
        self.residual_budgets = devices.residual_budgets(self.device)
        self.token_bytes = devices.cached_values_per_token(config) * self.dtype.itemsize
        self.cache_tokens = devices.cache_bytes(self.device) // self.token_bytes
        self.generation_settings = generation_settings(getattr(module, "generation_config", None))
        self.is_from_files = record is not None
        self.load_seconds = 0.0
        self.adapters: tuple[Path, ...] = ()  # the folders of the loaded adapters
        self._record = record or ModelRecord(name=module.name_or_path or type(module).__name__)
        self._longest_shared = longest_shared(config)
        self._packed_weights: ExitStack | None = None
        self._weights_lent = 0
        self.fast_path = FastPath()
        self_test = SelfTest(self)
        self_test.check_supported()
        self._extra_outputs = self_test.extra_outputs
        self_test.enable_shortcuts(
            may_prepack=owns_module and self.device.type == "cpu" and can_prepack(self.dtype)
        )

    def set_aside(self, reload: Callable[[], "Model"]) -> None:
        """Free the weights. When they are next needed, `engine` stops and they are loaded again."""
        _ = self.end_tokens  # cache it while the module is still loaded
        self._weights, self._packed_weights = reload, None
        gc.collect()
        devices.return_freed_memory()
        torch.cuda.empty_cache()

    def _loaded(self) -> _Weights:
        if not isinstance(self._weights, _Weights):
            if self.engine:
                self.engine.stop()
            fresh = self._weights()
            self._weights, self._packed_weights = fresh._loaded(), fresh._packed_weights
            self._config = fresh._config
        return self._weights

    @property
    def _module(self) -> Any:
        return self._loaded().module

    @property
    def _blocks(self) -> list[nn.Module]:
        return self._loaded().blocks

    @property
    def _head(self) -> nn.Module:
        return self._loaded().head

    @property
    def name(self) -> str:
        return self._record.name

    @property
    def record(self) -> ModelRecord:
        dtype = str(self.dtype).removeprefix("torch.")
        return self._record.model_copy(
            update={"dtype": dtype, "device": str(self.device), "fast_path": self.fast_path}
        )

    @property
    def module(self) -> Any:
        """The Hugging Face model. Its weights are never prepacked after this."""
        self._stop_prepacking()
        return self._module

    @property
    def blocks(self) -> list[nn.Module]:
        """The decoder blocks. Their weights are never prepacked after this."""
        self._stop_prepacking()
        return self._blocks

    @property
    def longest_shared(self) -> int:
        """The longest prompt that may share its prefix with others in a pass."""
        # The model's owner can switch its attention implementation at any time.
        if self.fast_path.shares_prefixes and takes_4d_mask(self._config):
            return self._longest_shared
        return 0

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """The tokens that end a reply."""
        configured = getattr(getattr(self._module, "generation_config", None), "eos_token_id", None)
        closing = self.tokenizer(self.encoder.end_of_reply, add_special_tokens=False)["input_ids"]
        tokens = [*configured] if isinstance(configured, list) else [configured]
        tokens.append(self.tokenizer.eos_token_id)
        tokens += [token for token in closing[:1] if token in self.tokenizer.added_tokens_decoder]
        return frozenset(token for token in tokens if token is not None)

    @contextmanager
    def ordinary_weights(self) -> Iterator[Any]:
        """The Hugging Face model in eval mode. Its weights are never prepacked after this."""
        self._stop_prepacking()
        with self.borrowed() as module:
            yield module

    @contextmanager
    def borrowed(self) -> Iterator[Any]:
        """The Hugging Face model in eval mode, for refgraft's own use.

        Its weights are unpacked only inside the `with` block, so no caller's code may be given it.
        """
        self._unpack()
        self._weights_lent += 1
        try:
            with evaluating(self._module):
                yield self._module
        finally:
            self._weights_lent -= 1

    def run(
        self,
        pack: Pack,
        hooks: Sequence[Hook] = (),
        resume: Resume | None = None,
        *,
        gradients: bool = False,
        trim: bool = True,
        also_at: Tensor | None = None,
        cache: Any = None,
        recomputes: bool = False,
    ) -> Tensor:
        """The model's own logits at the pack's read nodes, [reads, vocabulary].

        With `trim`, the last block's output is right only there, and at the nodes `also_at`.
        `cache` is one of transformers'. With `recomputes`, the gradient is checkpointed by block.
        """
        if gradients:
            self.require_gradients()
        if self.fast_path.prepacks and not gradients:
            self._prepack()
        else:
            self._unpack()
        slots = pack.slots(pack.read_nodes)
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(gradients))
            if not self._weights_lent:  # inside `borrowed`, training may have turned dropout on
                stack.enter_context(evaluating(self._module))
            stack.enter_context(
                shortcuts.head_input(self._head, lambda hidden: shortcuts.at_slots(hidden, slots))
            )
            if trim and self.fast_path.trims_last_block:
                needed = slots if also_at is None else torch.cat([slots, pack.slots(also_at)])
                stack.enter_context(shortcuts.trimmed(self._blocks[-1], needed.unique()))
            for block in self._blocks[:-1] if recomputes else ():  # the last one is trimmed
                stack.enter_context(checkpointed(block, keeps_mode=bool(self._weights_lent)))
            if resume:
                below = self._blocks[: resume.layer + 1]
                stack.enter_context(shortcuts.skipped(below, resume.hidden, self._extra_outputs))
            for layers, change in hooks:
                stack.enter_context(hooked(self._blocks, layers, change))
            caching = {"use_cache": False} if cache is None else self._caching(cache)
            logits: Tensor = self._module(**self._inputs(pack), **caching).logits[0]
        return logits

    def _caching(self, cache: Any) -> dict[str, Any]:
        return {"use_cache": True, self.cache_name: cache}

    def require_gradients(self) -> None:
        """Some quantised kernels have no backward pass, and a fit would silently leave them out."""
        if self._gap_in_gradients:
            raise InputError(
                f"Gradients do not pass through {self._gap_in_gradients}, so nothing can be fitted "
                "on this model. Use unquantised weights, or check it with --elicit never."
            )

    @cached_property
    def _gap_in_gradients(self) -> str | None:
        with self.borrowed() as module:
            return gap_in_gradients(module, self._blocks, self.device)

    def logits_of_only(self, tokens: Tensor) -> AbstractContextManager[None]:
        """Inside it, only these tokens' logits are right."""
        return shortcuts.head_of_only(self._head, tokens)

    def exit_logits(self, hidden: Tensor) -> Tensor:
        """The logits if the last block had put out these residuals, [rows, vocabulary]."""
        last, stream = self.depth - 1, hidden[:, None].to(self.device, self.dtype)
        pack = Pack.of_single_tokens(len(hidden))
        if self.fast_path.resumes:
            return self.run(pack, resume=Resume(last, stream), trim=False)
        return self.run(pack, [([last], lambda _, output: stream.to(output))], trim=False)

    def next_logits(
        self, tokens: Tensor, mask: Tensor, cache: Any, edit: Edit | None
    ) -> tuple[Tensor, Any]:
        """The logits after left-padded rows, and a cache, with which only one more token is run."""
        if self.fast_path.prepacks:
            self._prepack()
        fresh = slice(None) if cache is None else slice(-1, None)
        positions = (mask.cumsum(-1) - 1).clamp(min=0)
        with (
            torch.no_grad(),
            evaluating(self._module),
            shortcuts.head_input(self._head, lambda hidden: hidden[:, -1]),
            hooked(self._blocks, edit.layers, edit) if edit else nullcontext(),
        ):
            output = self._module(
                input_ids=tokens[:, fresh].to(self.device),
                attention_mask=mask.to(self.device),
                position_ids=positions[:, fresh].to(self.device),
                **self._caching(cache),
            )
        return output.logits[0], output.get(self.cache_name)

    def residuals(
        self,
        pack: Pack,
        layers: Sequence[int],
        hooks: Sequence[Hook] = (),
        resume: Resume | None = None,
        *,
        gradients: bool = False,
    ) -> Tensor:
        """These blocks' outputs, [layers, slots, width], from a pass that stops at the last one."""
        seen: dict[int, Tensor] = {}

        def look(layer: int, hidden: Tensor) -> Tensor:
            seen[layer] = hidden.flatten(0, -2).to(self.device, torch.float32)
            if layer == max(layers):
                raise _StopPass
            return hidden

        with suppress(_StopPass):
            self.run(pack, [*hooks, (layers, look)], resume, gradients=gradients, trim=False)
        return torch.stack([seen[layer] for layer in layers])

    def tapped(
        self,
        pack: Pack,
        layers: Sequence[int],
        nodes: Tensor,
        hooks: Sequence[Hook] = (),
        *,
        whole: bool,
        **options: Any,
    ) -> tuple[Tensor | None, Tensor]:
        """What `run` gives, and these blocks' outputs at `nodes`: [layers, nodes, width], on a CPU.

        Unless it is `whole`, the pass stops at the last of the layers, and gives no logits.
        """
        seen: dict[int, Tensor] = {}
        slots, logits = pack.slots(nodes), None

        def look(layer: int, hidden: Tensor) -> Tensor:
            seen[layer] = shortcuts.at_slots(hidden, slots).to(self.device)
            if not whole and layer == max(layers):
                raise _StopPass
            return hidden

        with suppress(_StopPass):
            logits = self.run(pack, [*hooks, (layers, look)], also_at=nodes, **options)
        return logits, torch.stack([seen[layer] for layer in layers]).cpu()

    def _inputs(self, pack: Pack) -> dict[str, Tensor]:
        inputs = {"input_ids": pack.tokens}
        if pack.visible is not None and pack.positions is not None:
            mask = torch.zeros(pack.visible.shape, dtype=self.dtype, device=self.device)
            mask.masked_fill_(~pack.visible.to(self.device), torch.finfo(self.dtype).min)
            mask = mask[None, None]
            if self.device.type == "cpu" and self.width >= shortcuts.NARROWEST_TILED:
                mask = shortcuts.tiled(mask, pack.visible)
            inputs |= {"attention_mask": mask, "position_ids": pack.positions}
        return {name: tensor.to(self.device) for name, tensor in inputs.items()}

    @cached_property
    def cache_name(self) -> str:
        """The name of the cache argument and output, which differs by version of transformers."""
        taken = inspect.signature(self._module.get_decoder().forward).parameters
        return "cache" if "cache" in taken else "past_key_values"

    def _prepack(self) -> None:
        self._loaded()
        if self._packed_weights is None and not self._weights_lent:
            self._packed_weights = ExitStack()
            for block in self._blocks:
                self._packed_weights.enter_context(shortcuts.prepacked(block))

    def _unpack(self) -> None:
        self._loaded()
        if self._packed_weights is not None:
            self._packed_weights.close()
            self._packed_weights = None

    def _stop_prepacking(self) -> None:
        """A caller may keep the modules that it was given, and read their weights at any time."""
        self.fast_path = replace(self.fast_path, prepacks=False)
        self._unpack()


def context_length(config: Any) -> int | None:
    return getattr(config, "max_position_embeddings", None)


def generation_settings(config: Any) -> dict[str, Any]:
    """What a model's `generation_config.json` changes from transformers' defaults."""
    return dict(config.to_diff_dict()) if config else {}
