"""Run prompts once and keep their residuals, to score them under any edit from its first layer."""

import copy
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from refgraft.blocks import Edit, edited_where, is_reply_side
from refgraft.engine.devices import graph_tokens, is_out_of_memory
from refgraft.engine.model import Model
from refgraft.engine.packing import Nodes, Pack, Tree
from refgraft.engine.prompt_cache import Kept, PromptCache, Recording
from refgraft.engine.shortcuts import Hook, Resume, at_slots
from refgraft.engine.tokens import Encoded
from refgraft.errors import RefgraftError

log = logging.getLogger(__name__)
T = TypeVar("T")
_ATTENDED = 4  # a pass over reply sides attends to this many packs of tokens


@dataclass(frozen=True)
class PromptOutput:
    """A model's outputs for one prompt."""

    index: int
    scores: Tensor  # [continuations], summed log-likelihoods
    log_probs: Tensor  # [watched positions, vocabulary]
    residuals: Tensor  # [layers asked for, width], the mean over watched positions
    tokens: Tensor | None = None  # if `log_probs` is only of these, [watched positions, count]


@dataclass
class _Rows:
    """Which row of a kept layer holds each node of the tree."""

    by_node: Tensor  # [nodes]; -1 for a node that is not kept
    count: int

    @classmethod
    def of(cls, tree: Tree, kept: Sequence[Nodes]) -> Self:
        nodes = torch.from_numpy(np.unique(np.concatenate(kept)))
        by_node = torch.full((tree.size,), -1)
        by_node[nodes] = torch.arange(len(nodes))
        return cls(by_node, len(nodes))


class Replay:
    """Prompts that can be read under any edit.

    `record` runs them and keeps some blocks' outputs for the first `replayed` of them. Until then,
    and below the lowest kept layer, `read` starts from the tokens, or from what a `cache` has.
    """

    def __init__(
        self,
        model: Model,
        prompts: Sequence[Encoded],
        replayed: int | None = None,
        cache: PromptCache | None = None,
    ) -> None:
        self.model, self.cache = model, cache
        self.tree = Tree(prompts)
        self.replayed = range(len(prompts) if replayed is None else replayed)
        self.kept: dict[int, Tensor] = {}  # layer → [kept nodes, width]
        self._fixed_edits: tuple[Edit, ...] = ()
        tree = self.tree
        self._all_rows = _Rows.of(tree, [path for i in self.replayed for path in tree.paths[i]])
        self._read_rows = _Rows.of(tree, [nodes for i in self.replayed for nodes in tree.scored(i)])

    def record(self, keep: Sequence[int], watch: Sequence[int] = ()) -> Iterator[PromptOutput]:
        """Read every prompt, keeping the layers in `keep` as far as the memory budget allows."""
        stores = self._allocate(keep)
        yield from self._read(range(len(self.tree.prompts)), None, watch, stores)
        self.kept = stores

    def read(
        self,
        edit: Edit | None = None,
        prompts: Iterable[int] | None = None,
        *,
        watch: Sequence[int] = (),
    ) -> Iterator[PromptOutput]:
        """Read the replayed prompts, or some of them, under an edit. They come in any order."""
        return self._read(self.replayed if prompts is None else prompts, edit, watch, {})

    def differentiable(
        self, edit: Edit | None = None, prompts: Iterable[int] | None = None
    ) -> Iterator[list[PromptOutput]]:
        """As `read`, with gradients. Each list is one pass, with a graph of its own."""
        run = partial(self._run, edit=edit, watch=(), stores={}, gradients=True)
        chosen = list(self.replayed if prompts is None else prompts)
        most_tokens = self._graph_tokens(edit) if edit and edit.layers else sys.maxsize
        if edit and self._may_run_reply_sides(edit, (), {}):
            assert self.cache is not None
            maskable = [index for index in chosen if self._is_maskable(index)]
            kept = [index for index in maskable if self.cache.has_keys(self.tree.prompts[index])]
            yield from self._in_reply_sides(kept, run, most_tokens)
            yield from self._in_packs(_without(maskable, kept), partial(self._in_two_passes, run))
            chosen = _without(chosen, maskable)
        yield from self._in_packs(chosen, run, most_tokens)

    def _graph_tokens(self, edit: Edit | None) -> int:
        model = self.model
        blocks = model.depth - min(edit.layers if edit else (), default=0)
        return graph_tokens(model.device, model.width * model.dtype.itemsize, blocks)

    def _recomputes(self, pack: Pack, edit: Edit | None) -> bool:
        """Packs are cut to fit, so only a long prompt's gradient is checkpointed."""
        tokens = pack.tokens.numel() + (0 if pack.earlier is None else len(pack.earlier))
        most = min(2 * self._graph_tokens(edit), 4 * self.model.pack_tokens)
        return len(pack.prompts) == 1 and tokens > most

    def _may_run_reply_sides(
        self, edit: Edit | None, watch: Sequence[int], stores: Mapping[int, Tensor]
    ) -> bool:
        if not (self.cache and self.cache.keeps_keys) or stores or self._fixed_edits:
            return False
        lowest = min([*(edit.layers if edit else ()), *watch, self.model.depth])
        return (edit is None or is_reply_side(edit)) and lowest >= self.cache.block

    def _is_maskable(self, index: int) -> bool:
        return self.tree.prompts[index].length <= self.model.longest_shared

    def _in_reply_sides(
        self, prompts: list[int], run: Callable[[Pack], T], most_tokens: int = sys.maxsize
    ) -> Iterator[T]:
        return self._in_packs(prompts, run, most_tokens, only_reply_sides=True)

    def _in_two_passes(self, run: Callable[..., T], pack: Pack) -> T:
        """The questions run with no graph, which only their reply sides then need."""
        assert self.cache is not None
        with self.cache.recording(self.tree, pack, with_keys=True, is_needed=True) as recording:
            self.model.run(pack, recording.hooks, cache=recording.cache)
        return run(self.tree.reply_sides(pack.prompts), just_kept=recording.kept)

    def logits(self) -> Iterator[tuple[int, Tensor]]:
        """Each prompt's own logits at its watched positions, [positions, vocabulary]."""

        def run(pack: Pack) -> list[tuple[int, Tensor]]:
            logits = self.model.run(pack)
            return [(index, logits[pack.reads(self.tree.watched(index))]) for index in pack.prompts]

        for of_pack in self._in_packs(list(self.replayed), run):
            yield from of_pack

    def every_residual(
        self, layer: int, edit: Edit | None = None, entering: Tensor | None = None
    ) -> Tensor:
        """One block's output at every distinct token of all the prompts, [tokens, width].

        `entering` is the previous block's output with `edit` applied, to skip the blocks below.
        """
        model = self.model
        rows = torch.empty(self.tree.size, model.width, device=model.device)

        def run(pack: Pack) -> None:
            if entering is not None and model.fast_path.resumes:
                resume = Resume(layer - 1, entering[pack.nodes].to(model.dtype))
                outputs = model.residuals(pack, [layer], resume=resume)
            else:
                outputs = model.residuals(pack, [layer], [(edit.layers, edit)] if edit else [])
            rows[pack.distinct_nodes] = outputs[0, pack.distinct_slots]

        list(self._in_packs(list(range(len(self.tree.prompts))), run))
        return rows

    def under(self, edit: Edit) -> Self:
        """These prompts with `edit` always on, so that a further edit can resume above it."""
        first = min(edit.layers)
        stores = {k: self._blank(k, store.device) for k, store in self.kept.items() if k >= first}
        if stores:
            for _ in self._read(self.replayed, edit, (), stores):
                pass
        edited = copy.copy(self)
        edited.kept = self.kept | stores
        edited._fixed_edits = (*self._fixed_edits, edit)
        return edited

    def only(self, prompts: Sequence[int]) -> Self:
        """Some of the replayed prompts, numbered afresh, with the residuals that were kept."""
        chosen = [self.tree.prompts[index] for index in prompts]
        part = type(self)(self.model, chosen, cache=self.cache)
        new_nodes = np.concatenate([path for paths in part.tree.paths for path in paths])
        old_nodes = np.concatenate([path for i in prompts for path in self.tree.paths[i]])
        for new, old in ((part._all_rows, self._all_rows), (part._read_rows, self._read_rows)):
            new.by_node[new_nodes], new.count = old.by_node[old_nodes], old.count
        part.kept, part._fixed_edits = self.kept, self._fixed_edits
        return part

    def restore(self, kept: dict[int, Tensor]) -> None:
        """Take back residuals that an earlier `record` kept and a checkpoint saved."""
        device = self._device_for(sum(store.nbytes for store in kept.values()))
        self.kept = {layer: store.to(device) for layer, store in kept.items()}

    def residuals_at(self, layer: int) -> Iterator[tuple[int, Tensor]]:
        """Each prompt's mean watched residual, from passes that stop at this block."""

        def run(pack: Pack) -> list[tuple[int, Tensor]]:
            (hidden,) = self.model.residuals(pack, [layer])
            watched = {i: pack.slots(torch.from_numpy(self.tree.watched(i))) for i in pack.prompts}
            return [(index, hidden[slots].mean(0).cpu()) for index, slots in watched.items()]

        for of_pack in self._in_packs(list(self.replayed), run):
            yield from of_pack

    def at_nodes(
        self, layers: Sequence[int], nodes: Sequence[Nodes], *, scored: bool = True
    ) -> Iterator[tuple[int, Tensor, Tensor]]:
        """`(index, scores, residuals)` of each prompt, with no edit and nothing kept.

        The residuals are these blocks' outputs at the prompt's `nodes`, [layers, nodes, width].
        Unless `scored`, the passes stop at the last of the layers, and the scores are empty.
        """
        run = partial(self._tapped, layers=layers, nodes=nodes, scored=scored, gradients=False)
        for of_pack in self._in_packs(list(self.replayed), run):
            for index, scores, hidden in of_pack:
                if len(of_pack) > 1 and (scores.isnan().any() or hidden.sum().isnan()):
                    (((_, scores, hidden),),) = self._in_packs([index], run)  # as in `_read`
                yield index, scores, hidden

    def differentiable_at_nodes(
        self, layers: Sequence[int], nodes: Sequence[Nodes]
    ) -> Iterator[list[tuple[int, Tensor, Tensor]]]:
        """As `at_nodes`, with gradients. Each list is one pass, with a graph of its own."""
        run = partial(self._tapped, layers=layers, nodes=nodes, scored=True, gradients=True)
        return self._in_packs(list(self.replayed), run)

    def _tapped(
        self,
        pack: Pack,
        layers: Sequence[int],
        nodes: Sequence[Nodes],
        scored: bool,
        gradients: bool,
    ) -> list[tuple[int, Tensor, Tensor]]:
        wanted = [torch.from_numpy(nodes[index]) for index in pack.prompts]
        with self._recording(pack, scored and not gradients, with_keys=True) as recording:
            logits, hidden = self.model.tapped(
                *(pack, layers, torch.cat(wanted), recording.hooks),
                whole=scored,
                gradients=gradients,
                cache=recording.cache,
                recomputes=gradients and self._recomputes(pack, None),
            )
        self._forget_if_not_finite(pack, logits)
        parts = hidden.split([len(part) for part in wanted], 1)
        if logits is None:
            scores = [torch.empty(0)] * len(parts)
        else:
            log_probs = logits.log_softmax(-1, dtype=torch.float32)
            scores = self._scores(pack, log_probs)
        return list(zip(pack.prompts, scores, parts, strict=True))

    def _recording(
        self, pack: Pack, is_wanted: bool, *, with_keys: bool
    ) -> AbstractContextManager[Recording]:
        if not (self.cache and is_wanted):
            return nullcontext(Recording())
        with_keys = with_keys and all(map(self._is_maskable, pack.prompts))
        return self.cache.recording(self.tree, pack, with_keys=with_keys)

    def _forget_if_not_finite(self, pack: Pack, logits: Tensor | None) -> None:
        """One prompt's NaN has then spread to the others of its pack."""
        if self.cache and logits is not None and logits.isnan().any():
            for index in pack.prompts:
                self.cache.forget(self.tree.prompts[index])

    def _allocate(self, layers: Sequence[int]) -> dict[int, Tensor]:
        """Past the accelerator's budget use the host; past the host's, keep fewer layers."""
        model = self.model
        layers = sorted(set(layers)) if model.fast_path.resumes else []
        if not layers:
            return {}
        layer_bytes = self._rows(layers[0]).count * model.width * model.dtype.itemsize
        device, (_, on_host) = self._device_for(len(layers) * layer_bytes), model.residual_budgets
        if device.type == "cpu" and (room := on_host // layer_bytes) < len(layers):
            layers = [layers[step * len(layers) // room] for step in range(room)]
        return {layer: self._blank(layer, device) for layer in layers}

    def _device_for(self, kept_bytes: int) -> torch.device:
        on_device, _ = self.model.residual_budgets
        return self.model.device if kept_bytes <= on_device else torch.device("cpu")

    def _rows(self, layer: int) -> _Rows:
        """The last block's output only matters at the nodes whose logits are read."""
        return self._read_rows if layer == self.model.depth - 1 else self._all_rows

    def _blank(self, layer: int, device: torch.device) -> Tensor:
        """Filled with NaN, which `_keep` overwrites."""
        shape = (self._rows(layer).count, self.model.width)
        return torch.full(shape, torch.nan, dtype=self.model.dtype, device=device)

    def _read(
        self,
        prompts: Iterable[int],
        edit: Edit | None,
        watch: Sequence[int],
        stores: dict[int, Tensor],
    ) -> Iterator[PromptOutput]:
        run = partial(self._run, edit=edit, watch=watch, stores=stores, gradients=False)
        prompts, kept = list(prompts), []
        if self.cache and self._may_run_reply_sides(edit, watch, stores):
            kept = [index for index in prompts if self.cache.has_keys(self.tree.prompts[index])]
        whole = self._in_packs(_without(prompts, kept), run)
        for readings in chain(self._in_reply_sides(kept, run), whole):
            for reading in readings:
                if len(readings) > 1 and reading.scores.isnan().any():
                    # A mask multiplies by zero, so one prompt's NaN spreads through its pack.
                    ((reading,),) = self._in_packs([reading.index], run)
                yield reading

    def _in_packs(
        self,
        prompts: list[int],
        run: Callable[[Pack], T],
        most_tokens: int = sys.maxsize,
        *,
        only_reply_sides: bool = False,
    ) -> Iterator[T]:
        """Run each pack of the prompts, halving the packs whenever memory runs out."""
        model, tree = self.model, self.tree

        def grouped(prompts: list[int]) -> list[list[int]]:
            budget = min(model.pack_tokens, most_tokens)
            if only_reply_sides:
                return tree.groups_of_reply_sides(prompts, budget, _ATTENDED * model.pack_tokens)
            return tree.groups(prompts, budget, model.longest_shared)

        waiting = grouped(prompts)[::-1]
        while waiting:
            group = waiting.pop()
            if only_reply_sides:
                pack = tree.reply_sides(group)
            else:
                pack = tree.pack(group, model.longest_shared)
            try:
                outcome = run(pack)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if len(group) == 1:
                    raise RefgraftError(
                        "Out of memory on a single prompt: use a smaller dtype or a larger device."
                    ) from error
                held = model.pack_tokens if only_reply_sides else pack.tokens.numel()
                model.pack_tokens = min(model.pack_tokens, held) // 2
                log.warning("Out of memory; going on with %d tokens a pass.", model.pack_tokens)
                middle = len(group) // 2
                rest = [index for later in waiting for index in later]
                waiting = grouped(rest)
                waiting += [group[middle:], group[:middle]]
            else:
                yield outcome

    def _run(
        self,
        pack: Pack,
        edit: Edit | None,
        watch: Sequence[int],
        stores: dict[int, Tensor],
        gradients: bool,
        just_kept: Mapping[bytes, Kept] = {},
    ) -> list[PromptOutput]:
        first = min([*(edit.layers if edit else ()), *watch, *stores, self.model.depth - 1])
        resume, earlier = self._resume(pack, first) if pack.earlier is None else None, None
        cache = None if resume or self._fixed_edits else self.cache
        if can_cache := cache is not None and cache.block <= first:
            assert cache is not None
            resume, earlier = cache.resumed(self.tree, pack, just_kept) or (None, None)
        done = resume.layer if resume else -1  # the kept residuals include the fixed edits
        hooks: list[Hook] = [
            ([layer for layer in fixed.layers if layer > done], fixed)
            for fixed in self._fixed_edits
        ]
        if edit and getattr(edit, "only_where_read", False):
            is_read = torch.isin(pack.nodes, pack.read_nodes)
            hooks.append((edit.layers, partial(edited_where, edit, is_read)))
        elif edit and is_reply_side(edit) and pack.earlier is None:
            reply_sides = self.tree.on_reply_side(pack.nodes)
            hooks.append((edit.layers, partial(edited_where, edit, reply_sides)))
        elif edit:
            hooks.append((edit.layers, edit))
        seen: dict[int, Tensor] = {}

        def look(layer: int, hidden: Tensor) -> Tensor:
            seen[layer] = at_slots(hidden, pack.slots(pack.read_nodes)).to(self.model.device)
            return hidden

        hooks += [(watch, look), (list(stores), partial(self._keep, pack, stores))]
        is_new = can_cache and not (resume or gradients)
        leaves_questions = edit is None or is_reply_side(edit)
        with self._recording(pack, is_new, with_keys=leaves_questions) as recording:
            logits = self.model.run(
                *(pack, [*recording.hooks, *hooks], resume),
                gradients=gradients,
                cache=recording.cache if earlier is None else earlier,
                recomputes=gradients and self._recomputes(pack, edit),
            )
        self._forget_if_not_finite(pack, logits if is_new else None)
        residuals = torch.empty(0, len(logits), self.model.width)
        if watch:
            residuals = torch.stack([seen[layer] for layer in watch]).float()
        log_probs = logits.log_softmax(-1, dtype=torch.float32)
        readings = []
        for index, scores in zip(pack.prompts, self._scores(pack, log_probs), strict=True):
            watched = pack.reads(self.tree.watched(index))
            means = residuals[:, watched].mean(1).cpu()
            readings.append(PromptOutput(index, scores, log_probs[watched], means))
        return readings

    def _resume(self, pack: Pack, first: int) -> Resume | None:
        layer = max((layer for layer in self.kept if layer <= first), default=None)
        if layer is None or max(pack.prompts) not in self.replayed:
            return None
        rows = self._rows(layer).by_node[pack.nodes]
        hidden = self.kept[layer][rows].to(self.model.device)
        if layer == self.model.depth - 1:
            hidden = hidden.masked_fill((rows < 0).to(hidden.device)[..., None], 0)
        return Resume(layer, hidden)

    def _keep(self, pack: Pack, stores: dict[int, Tensor], layer: int, hidden: Tensor) -> Tensor:
        # The last block is only worked out where it is read.
        is_last = layer == self.model.depth - 1
        nodes = pack.read_nodes if is_last else pack.distinct_nodes
        by_node = self._rows(layer).by_node
        nodes = nodes[by_node[nodes] >= 0]
        store, rows = stores[layer], by_node[nodes]
        outputs = at_slots(hidden, pack.slots(nodes)).to(store)
        if not is_last and not outputs.sum(dtype=torch.float32).isfinite():
            outputs = outputs.where(
                outputs.isfinite(), store[rows]
            )  # other prompts share some rows
        store[rows] = outputs
        return hidden

    def _scores(self, pack: Pack, log_probs: Tensor) -> list[Tensor]:
        """One lookup serves the whole pack, since each costs a gradient the size of `log_probs`."""
        prompts = [self.tree.prompts[index] for index in pack.prompts]
        nodes = [part for index in pack.prompts for part in self.tree.scored(index)]
        tokens = [
            token
            for prompt in prompts
            for at, sequence in enumerate(prompt.sequences)
            for token in sequence[prompt.start_of(at) :]
        ]
        picked = log_probs[pack.reads(np.concatenate(nodes)), tokens].cpu()
        sums = torch.stack([part.sum() for part in picked.split([*map(len, nodes)])])
        return list(sums.split([len(prompt.sequences) for prompt in prompts]))


def _without(prompts: Sequence[int], others: Sequence[int]) -> list[int]:
    excluded = set(others)
    return [index for index in prompts if index not in excluded]
