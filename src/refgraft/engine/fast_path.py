"""Decide which shortcuts of the fast path a model may take.

Its config rules some out. The rest are tested as it loads, against plain forward passes.
"""

import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from refgraft.blocks import find_blocks, hidden_of, hooked, text_config, with_hidden
from refgraft.engine.devices import is_out_of_memory, layer_configs
from refgraft.engine.packing import Pack, Tree
from refgraft.engine.private import attention_implementation
from refgraft.engine.shortcuts import Hook, Resume, block_output, replaced_forward
from refgraft.engine.tokens import Encoded, Encoder, Tokens
from refgraft.errors import InputError, first_line
from refgraft.results.records import FastPath

log = logging.getLogger(__name__)

_BRANCH = 8  # the tokens that a test prompt has after the opening that all of them share

_PLAIN_ATTENTION = frozenset({"full_attention", "sliding_attention", "chunked_attention"})
# Settings that give a length past which attention is not plainly causal, or positions are rescaled.
_LENGTH_LIMITS = (
    "sliding_window",
    "sliding_window_size",
    "attention_window_size",
    "attention_chunk_size",
    "keep_window_size",
    "index_topk",
    "max_position_embeddings",
    "original_max_position_embeddings",
)


def longest_shared(config: Any) -> int:
    """The longest prompt for which a prefix tree's mask can replace the model's own."""
    layers = layer_configs(config)
    limits = (getattr(layer, name, None) for layer in layers for name in _LENGTH_LIMITS)
    return min(filter(None, limits), default=sys.maxsize)


def takes_4d_mask(config: Any) -> bool:
    """FlashAttention reads any mask as padding, and a 4-D one makes it index out of range."""
    return attention_implementation(config) in ("eager", "sdpa")


class _TestedModel(Protocol):
    """What the self-test uses of `Model`, which imports this module."""

    tokenizer: Any
    encoder: Encoder
    depth: int
    width: int
    device: torch.device
    dtype: torch.dtype
    pack_tokens: int
    fast_path: FastPath

    @property
    def longest_shared(self) -> int: ...

    def borrowed(self) -> AbstractContextManager[Any]: ...

    def run(
        self, pack: Pack, hooks: Sequence[Hook] = (), resume: Resume | None = None
    ) -> Tensor: ...

    def residuals(
        self,
        pack: Pack,
        layers: Sequence[int],
        hooks: Sequence[Hook] = (),
        resume: Resume | None = None,
    ) -> Tensor: ...


class SelfTest:
    """Compares passes over two short prompts with plain ones, under an edit of a late block."""

    def __init__(self, model: _TestedModel) -> None:
        self._model = model
        self._generator = torch.Generator().manual_seed(0)
        self._edited_layer = max(model.depth - 2, 0)
        self._opening = model.encoder.tokenise("The")[0]
        self.extra_outputs: int | None = None  # see `shortcuts.block_output`

    def check_supported(self) -> None:
        """Run the plain passes, and refuse a model that even plain hooks cannot edit and score."""
        model = self._model
        with model.borrowed() as module:
            self._name, self._config = type(module).__name__, text_config(module)
            self._blocks = find_blocks(module)
            self._vocabulary = min(len(model.tokenizer), self._config.vocab_size)
            prompts = [
                self._opening + self._random_tokens(count) for count in (_BRANCH, _BRANCH // 2)
            ]
            self._expected = torch.cat([self._plain_logits(module, tokens) for tokens in prompts])
        self._longest_shared = longest_shared(self._config)
        self._tree = _tree(prompts)
        self._rows = self._tree.pack([0, 1], longest_shared=0)
        self._outputs: dict[int, Tensor] = {}  # each block's, for `_rows`
        hooks: list[Hook] = [
            ([self._edited_layer], _edit),
            (range(model.depth), partial(_keep, self._outputs)),
        ]
        if not self._has_expected_logits(self._rows, model.run(self._rows, hooks)):
            raise InputError(
                f"{self._name} is not supported: its scores are not finite or depend on later "
                "tokens. If it is a causal model, try --dtype float32."
            )

    def enable_shortcuts(self, *, may_prepack: bool) -> None:
        """Set the model's `fast_path` to the shortcuts that change nothing but rounding.

        Call `check_supported` first.
        """
        model = self._model
        candidates = {
            "resumes": _passes(self._every_block_resumes),
            "trims_last_block": True,
            "shares_prefixes": self._can_share_prefixes(),
            "prepacks": may_prepack,
        }
        model.fast_path = FastPath(**candidates)
        if not _passes(self._whole_pass_agrees):  # rare, so try them one by one only here
            model.fast_path = FastPath()
            for shortcut in filter(candidates.get, candidates):
                before = model.fast_path
                model.fast_path = replace(before, **{shortcut: True})
                if not _passes(self._whole_pass_agrees):
                    model.fast_path = before
        if not (model.fast_path.resumes and model.fast_path.shares_prefixes):
            log.warning(
                "%s cannot take the whole fast path, so it runs more slowly, with the same scores.",
                self._name,
            )

    def _random_tokens(self, count: int) -> Tokens:
        return tuple(torch.randint(self._vocabulary, (count,), generator=self._generator).tolist())

    def _plain_logits(self, module: Any, tokens: Tokens) -> Tensor:
        def check_output(_block: nn.Module, _inputs: Any, output: Any) -> None:
            self.extra_outputs = None if isinstance(output, Tensor) else len(output) - 1
            shape, expected = list(hidden_of(output).shape), [1, len(tokens), self._model.width]
            if shape != expected:
                raise InputError(
                    f"{self._name} is not supported: refgraft needs one residual stream, but for "
                    f"{len(tokens)} tokens a block returns the shape {shape}, not {expected}."
                )

        with torch.no_grad(), ExitStack() as hooks:
            for block in self._blocks:
                hooks.enter_context(block.register_forward_hook(check_output))
            hooks.enter_context(hooked(self._blocks, [self._edited_layer], _edit))
            logits: Tensor = module(torch.tensor([tokens], device=self._model.device)).logits
        return logits[0, -2:].float().cpu()

    def _has_expected_logits(self, pack: Pack, logits: Tensor) -> bool:
        reads = torch.cat([pack.reads(self._tree.scored(prompt)[0]) for prompt in (0, 1)])
        error = _relative_error(logits.cpu()[reads].flatten(), self._expected.flatten())
        return bool(error <= self._tolerance(in_16_bits=0.1))

    def _tolerance(self, *, in_16_bits: float) -> float:
        return in_16_bits if self._model.dtype.itemsize < 4 else 1e-3

    def _differs_only_by_summation_order(self, actual: Tensor, expected: Tensor) -> bool:
        """For passes of one shape. Experts' sums can still round differently in the last bit."""
        tolerance = max(2 * torch.finfo(self._model.dtype).eps, 1e-4)
        return bool(_relative_error(actual, expected).max() <= tolerance)

    def _whole_pass_agrees(self) -> bool:
        """With the shortcuts that are on: a pass from the tokens, and one from the edited block."""
        model, layer = self._model, self._edited_layer
        pack = self._tree.pack([0, 1], model.longest_shared)
        kept: dict[int, Tensor] = {}
        passes = [model.run(pack, [([layer], partial(_keep, kept)), ([layer], _edit)])]
        if model.fast_path.resumes:
            passes.append(model.run(pack, [([layer], _edit)], Resume(layer, kept[layer])))
        return all(self._has_expected_logits(pack, logits) for logits in passes)

    def _every_block_resumes(self) -> bool:
        """Run each block with all those below it skipped, which costs one pass in all.

        This fails if a block needs more than their output, such as their keys and values.
        """
        model = self._model
        for layer in range(1, model.depth):
            hooks = [([layer], _edit)] if layer == self._edited_layer else []
            resume = Resume(layer - 1, self._outputs[layer - 1].to(model.device, copy=True))
            (resumed,) = model.residuals(self._rows, [layer], hooks, resume)
            if not self._differs_only_by_summation_order(
                resumed, self._outputs[layer].flatten(0, 1)
            ):
                return False
        last = Resume(model.depth - 1, self._outputs[model.depth - 1].to(model.device))
        return self._has_expected_logits(self._rows, model.run(self._rows, resume=last))

    def _can_share_prefixes(self) -> bool:
        return (
            _may_obey_tree_mask(self._config, self._blocks)
            and self._longest_shared > len(self._opening) + _BRANCH
            and _passes(self._branches_are_isolated)
            and _passes(self._full_pack_agrees)
        )

    def _branches_are_isolated(self) -> bool:
        """Changing the tokens that a prompt's mask hides must leave its outputs as they were.

        This fails for recurrent and convolutional blocks, which read the slots before their own.
        """
        pack = self._tree.pack([0, 1], self._longest_shared)
        slots = pack.slots(torch.from_numpy(self._tree.paths[_last_prompt(self._tree)][0]))
        changed = torch.tensor([self._random_tokens(pack.tokens.numel())])
        changed[0, slots] = pack.tokens[0, slots]
        return self._differs_only_by_summation_order(
            self._outputs_of_each_kind(replace(pack, tokens=changed), slots),
            self._outputs_of_each_kind(pack, slots),
        )

    def _full_pack_agrees(self) -> bool:
        """The last prompt of a full pack must get the outputs that it gets alone.

        This fails if attention counts slots instead of positions, or has a window that we missed.
        """
        model, longest = self._model, self._longest_shared
        length = min(longest - 1, model.pack_tokens // 2)  # `longest` counts the target too
        opening = self._opening + self._random_tokens(max(length - _BRANCH - len(self._opening), 0))
        count = max((model.pack_tokens - len(opening)) // _BRANCH, 2)
        tree = _tree([opening + self._random_tokens(_BRANCH) for _ in range(count)])
        last = _last_prompt(tree)
        branch = torch.from_numpy(tree.paths[last][0][-_BRANCH:])
        packs = (tree.pack(list(range(count)), longest), tree.pack([last], longest))
        try:
            packed, expected = (self._outputs_of_each_kind(p, p.slots(branch)) for p in packs)
        except RuntimeError as error:
            if not is_out_of_memory(error) or count == 2:
                raise
        else:
            # Rounding can send a token to another expert, so go by the median over the tokens.
            worst = _relative_error(packed, expected).median(-1).values.max()
            return bool(worst <= self._tolerance(in_16_bits=0.03))
        model.pack_tokens //= 2
        return self._full_pack_agrees()

    def _outputs_of_each_kind(self, pack: Pack, slots: Tensor) -> Tensor:
        """[kinds, slots, width]: the output of one block of each kind, run on the embeddings.

        No other block runs, so a full pack is cheap and rounding errors do not build up.
        """
        layers = _one_layer_of_each_kind(self._config, self._blocks)
        outputs: list[Tensor] = []

        def bypass(hidden_states: Tensor, *_args: Any, **_kwargs: Any) -> Any:
            return block_output(hidden_states, self.extra_outputs)

        def record(forward: Any, /, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
            output = forward(hidden_states.clone(), *args, **kwargs)
            outputs.append(hidden_of(output)[0, slots].cpu())
            return with_hidden(output, hidden_states)

        with ExitStack() as stack:
            for layer, block in enumerate(self._blocks):
                forward = partial(record, block.forward) if layer in layers else bypass
                stack.enter_context(replaced_forward(block, forward))
            self._model.residuals(pack, [max(layers)])
        return torch.stack(outputs)


def _passes(check: Callable[[], bool]) -> bool:
    try:
        return check()
    except Exception as error:  # any failure only means that this model needs plain hooks
        log.debug("%s raised: %s", check.__name__, first_line(error))
        return False


def _edit(_layer: int, hidden: Tensor) -> Tensor:
    return hidden + 0.25 * hidden.roll(1, -1)


def _keep(outputs: dict[int, Tensor], layer: int, hidden: Tensor) -> Tensor:
    outputs[layer] = hidden.clone()
    return hidden


def _tree(prompts: Sequence[Tokens]) -> Tree:
    """Each prompt is read at its last two tokens. The 0 after it is a target, and is never run."""
    return Tree([Encoded(((*tokens, 0),), len(tokens) - 1, range(0)) for tokens in prompts])


def _last_prompt(tree: Tree) -> int:
    """The prompt that takes the last slots of a pack."""
    return max(range(len(tree.prompts)), key=lambda prompt: tree.paths[prompt][0][-1])


def _relative_error(actual: Tensor, expected: Tensor) -> Tensor:
    """Of each vector along the last dimension."""
    actual, expected = actual.float().cpu(), expected.float().cpu()
    error: Tensor = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-12)
    return error


def _may_obey_tree_mask(config: Any, blocks: Sequence[nn.Module]) -> bool:
    """False if the model is known to need ordinary rows, so that it is never given the mask."""
    return (
        takes_4d_mask(config)
        and _PLAIN_ATTENTION.issuperset(getattr(config, "layer_types", None) or ())
        and not any(map(_has_own_mask, blocks))
    )


def _has_own_mask(block: nn.Module) -> bool:
    """A stored mask, such as GPT-Neo's window, goes by a token's slot and not by its position."""
    return any(
        buffer.dtype == torch.bool and buffer.dim() >= 2 and buffer.shape[-1] == buffer.shape[-2]
        for buffer in block.buffers()
    )


def _one_layer_of_each_kind(config: Any, blocks: Sequence[nn.Module]) -> list[int]:
    """Blocks are of one kind if they have the same layer type, module classes and switches."""
    layer_types = getattr(config, "layer_types", None) or [None] * len(blocks)
    first: dict[object, int] = {}
    for layer, block in enumerate(blocks):
        first.setdefault((layer_types[layer], *map(_class_and_switches, block.modules())), layer)
    return list(first.values())


def _class_and_switches(module: nn.Module) -> object:
    """Numbers are left out, because each block holds its own index."""
    switches = (item for item in vars(module).items() if isinstance(item[1], bool | str))
    return type(module), frozenset(switches)
