"""Logits and their Jacobian under a shift of the last token's residual, from a key-value cache."""

import copy
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache

from refgraft.engine.devices import is_out_of_memory
from refgraft.engine.model import Model
from refgraft.engine.packing import Pack, Tree
from refgraft.engine.shortcuts import Hook, Resume, at_slots
from refgraft.engine.tokens import Encoded, Tokens
from refgraft.errors import RefgraftError, first_line

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Decision:
    """A prompt, and the next tokens whose logits are wanted."""

    prompt: Tokens
    options: Tokens


class LastTokens:
    """Decisions that can be differentiated at any of `layers`. Use it inside `model.borrowed()`.

    A shift of the last token changes no earlier position, so those run once and are cached.
    """

    def __init__(self, model: Model, decisions: Sequence[Decision], layers: Sequence[int]) -> None:
        self._model, self._decisions, self._layers = model, decisions, layers
        self._tree = _tree(decisions)
        self._groups: list[_Plain | _Cached] = []

    def mean_residual(self, layer: int) -> Tensor:
        """The block's unshifted output at the last tokens, [width]."""
        residuals = torch.cat(self._for_each_group(lambda group: group.residuals[layer].cpu()))
        return residuals.mean(0, dtype=torch.float64)

    def linearised(self, layer: int, shift: Tensor) -> tuple[Tensor, Tensor]:
        """With `shift` added to this block's output: logits [options], Jacobian [options, width].

        The options of all the decisions are listed in order. Both results are in float64.
        """
        per_group = self._for_each_group(lambda group: group.linearised(layer, shift.float()))
        owners = [n for g in self._groups for n in g.prompts for _ in self._decisions[n].options]
        order = torch.tensor(owners).argsort(stable=True)
        logits, jacobian = (
            torch.cat(parts)[order].double() for parts in zip(*per_group, strict=True)
        )
        return logits, jacobian

    def _for_each_group(self, work: Callable[["_Plain | _Cached"], Any]) -> list[Any]:
        """Work on every group, starting again with smaller groups whenever memory runs out."""
        model = self._model
        while True:
            try:
                self._groups = self._groups or list(self._grouped())
                return [work(group) for group in self._groups]
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if model.pack_tokens <= 1:
                    raise RefgraftError(
                        "Out of memory on the labels' keys and values: use fewer labels, a smaller "
                        "dtype or a larger device."
                    ) from error
                self._groups, model.pack_tokens = [], model.pack_tokens // 2
                log.warning("Out of memory; going on with %d tokens a pass.", model.pack_tokens)

    def _grouped(self) -> Iterator["_Plain | _Cached"]:
        model, tree, uncached = self._model, self._tree, 0
        arguments = (model, tree, self._decisions, self._layers)
        for prompts in tree.groups(
            range(len(tree.prompts)), model.pack_tokens, model.longest_shared
        ):
            takes_mask = tree.prompts[prompts[0]].length <= model.longest_shared
            if takes_mask and (cached := _cached_if_same(*arguments, prompts)):
                yield cached
            else:
                uncached += len(prompts)
                yield from (_Plain(*arguments, [prompt]) for prompt in prompts)
        if uncached:
            log.warning(
                "%d prompts cannot be cached on this model, so each step runs them whole. That is "
                "far slower, with the same result.",
                uncached,
            )


def cacheable(model: Model, decisions: Sequence[Decision]) -> int:
    """How many of the first decisions the cache has room for."""
    count = len(decisions)
    while count > 1 and (tokens := _tree(decisions[:count]).size) > model.cache_tokens:
        count = max(1, count * model.cache_tokens // tokens)
    return count


def _tree(decisions: Sequence[Decision]) -> Tree:
    """The 0 after each prompt is a target, and is never run."""
    return Tree([Encoded(((*one.prompt, 0),), len(one.prompt), range(0)) for one in decisions])


class _Plain:
    """One prompt, run whole, with a backward pass for each option."""

    def __init__(
        self,
        model: Model,
        tree: Tree,
        decisions: Sequence[Decision],
        layers: Sequence[int],
        prompts: list[int],
    ) -> None:
        self.prompts, self._model = prompts, model
        self._options = list(decisions[prompts[0]].options)
        self._pack = tree.pack(prompts, longest_shared=0)
        self.residuals = dict(
            zip(layers, model.residuals(self._pack, layers)[:, -1:].clone(), strict=True)
        )

    def linearised(self, layer: int, shift: Tensor) -> tuple[Tensor, Tensor]:
        shift = shift.clone().requires_grad_()
        with torch.enable_grad():
            shifts = nn.functional.pad(shift[None], (0, 0, self._pack.tokens.numel() - 1, 0))
            logits = self._model.run(self._pack, [_adding(layer, shifts)], gradients=True)
            logits = logits[0, self._options]
            rows = [torch.autograd.grad(logit, shift, retain_graph=True)[0] for logit in logits]
        return logits.detach().float().cpu(), torch.stack(rows)


class _Cached:
    """A pack of prompts, of which only the last tokens run again.

    Each last token runs once for each of its options, with its own copy of the shift. No copy sees
    another, so one backward pass gives every row of the Jacobian.
    """

    def __init__(
        self,
        model: Model,
        tree: Tree,
        decisions: Sequence[Decision],
        layers: Sequence[int],
        prompts: list[int],
    ) -> None:
        self.prompts, self._model = prompts, model
        pack = tree.pack(prompts, model.longest_shared)
        paths = [tree.paths[prompt][0] for prompt in prompts]
        last_nodes = np.array([path[-1] for path in paths])
        slots = pack.slots(torch.from_numpy(last_nodes))
        counts = torch.tensor([len(decisions[prompt].options) for prompt in prompts])
        self._owners = torch.arange(len(prompts)).repeat_interleave(counts)
        self._options = [option for prompt in prompts for option in decisions[prompt].options]
        self.residuals: dict[int, Tensor] = {}

        def keep(layer: int, hidden: Tensor) -> Tensor:
            self.residuals[layer] = at_slots(hidden, slots).to(model.device)
            return hidden

        self._cache = DynamicCache()
        logits = model.run(pack, [(layers, keep)], cache=self._cache)
        reads = pack.reads(last_nodes)[self._owners].tolist()
        self.unshifted_logits = logits[reads, self._options].float().cpu()
        self.largest_logit = float(logits.abs().max())

        earlier = np.stack([np.isin(pack.nodes[0].numpy(), path[:-1]) for path in paths])
        itself = torch.eye(len(self._options), dtype=torch.bool)
        copies = torch.arange(len(self._options))
        self._copies = Pack(
            prompts=prompts,
            nodes=copies[None],
            tokens=pack.tokens[:, slots[self._owners]],
            positions=torch.tensor([[len(path) - 1 for path in paths]])[:, self._owners],
            visible=torch.cat([torch.from_numpy(earlier)[self._owners], itself], 1),
            distinct_nodes=copies,
            distinct_slots=copies,
            read_nodes=copies,
        )

    def linearised(self, layer: int, shift: Tensor) -> tuple[Tensor, Tensor]:
        model, options = self._model, self._options
        shifts = shift.repeat(len(options), 1).requires_grad_()
        resume = None
        if model.fast_path.resumes:
            resume = Resume(layer, self.residuals[layer][self._owners][None])
        cache = copy.copy(self._cache)  # a pass rebinds each layer's tensors to longer ones
        cache.layers = [copy.copy(part) for part in cache.layers]
        with torch.enable_grad(), model.logits_of_only(torch.tensor(options)):
            hooks = [_adding(layer, shifts)]
            logits = model.run(self._copies, hooks, resume, gradients=True, trim=False, cache=cache)
            logits = logits[list(range(len(options))), options].float()
            (jacobian,) = torch.autograd.grad(logits.sum(), shifts)
        return logits.detach().cpu(), jacobian


def _cached_if_same(
    model: Model,
    tree: Tree,
    decisions: Sequence[Decision],
    layers: Sequence[int],
    prompts: list[int],
) -> _Cached | None:
    """The cached pack, if with no shift it gives the logits that its whole prompts gave."""
    try:
        cached = _Cached(model, tree, decisions, layers, prompts)
        logits, _ = cached.linearised(min(layers), torch.zeros(model.width))
    except Exception as error:  # any other failure only means that this model needs plain passes
        if isinstance(error, RuntimeError) and is_out_of_memory(error):
            raise
        log.debug("The cached pass raised: %s", first_line(error))
        return None
    tolerance = (0.05 if model.dtype.itemsize < 4 else 1e-3) * cached.largest_logit
    return cached if (logits - cached.unshifted_logits).abs().mean() <= tolerance else None


def _adding(layer: int, shifts: Tensor) -> Hook:
    return [layer], lambda _layer, hidden: (hidden + shifts.to(hidden.device)).to(hidden.dtype)
