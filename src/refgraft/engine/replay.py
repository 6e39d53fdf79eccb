"""Run prompts once and keep their residuals, to score them under any edit from its first layer."""

import copy
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from refgraft.blocks import Edit
from refgraft.engine.devices import graph_tokens, is_out_of_memory
from refgraft.engine.model import Model
from refgraft.engine.packing import Nodes, Pack, Tree
from refgraft.engine.shortcuts import Hook, Resume, at_slots
from refgraft.engine.tokens import Encoded
from refgraft.errors import RefgraftError

log = logging.getLogger(__name__)
T = TypeVar("T")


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
    and below the lowest kept layer, `read` starts from the tokens.
    """

    def __init__(
        self, model: Model, prompts: Sequence[Encoded], replayed: int | None = None
    ) -> None:
        self.model = model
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
        model, most_tokens = self.model, sys.maxsize
        if edit and edit.layers:
            blocks = model.depth - min(edit.layers)
            most_tokens = graph_tokens(model.device, model.width * model.dtype.itemsize, blocks)
        return self._in_packs(list(self.replayed if prompts is None else prompts), run, most_tokens)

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
        part = type(self)(self.model, [self.tree.prompts[index] for index in prompts])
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
        logits, hidden = self.model.tapped(
            pack, layers, torch.cat(wanted), whole=scored, gradients=gradients
        )
        parts = hidden.split([len(part) for part in wanted], 1)
        if logits is None:
            scores = [torch.empty(0)] * len(parts)
        else:
            log_probs = logits.log_softmax(-1, dtype=torch.float32)
            scores = [self._scores(index, pack, log_probs) for index in pack.prompts]
        return list(zip(pack.prompts, scores, parts, strict=True))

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
        for readings in self._in_packs(list(prompts), run):
            for reading in readings:
                if len(readings) > 1 and reading.scores.isnan().any():
                    # A mask multiplies by zero, so one prompt's NaN spreads through its pack.
                    ((reading,),) = self._in_packs([reading.index], run)
                yield reading

    def _in_packs(
        self, prompts: list[int], run: Callable[[Pack], T], most_tokens: int = sys.maxsize
    ) -> Iterator[T]:
        """Run each pack of the prompts, halving the packs whenever memory runs out."""
        model = self.model
        budget = min(model.pack_tokens, most_tokens)
        waiting = self.tree.groups(prompts, budget, model.longest_shared)[::-1]
        while waiting:
            group = waiting.pop()
            pack = self.tree.pack(group, model.longest_shared)
            try:
                outcome = run(pack)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if len(group) == 1:
                    raise RefgraftError(
                        "Out of memory on a single prompt: use a smaller dtype or a larger device."
                    ) from error
                model.pack_tokens = min(model.pack_tokens, pack.tokens.numel()) // 2
                log.warning("Out of memory; going on with %d tokens a pass.", model.pack_tokens)
                middle = len(group) // 2
                rest = [index for later in waiting for index in later]
                waiting = self.tree.groups(rest, model.pack_tokens, model.longest_shared)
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
    ) -> list[PromptOutput]:
        first = min([*(edit.layers if edit else ()), *watch, *stores, self.model.depth - 1])
        resume = self._resume(pack, first)
        done = resume.layer if resume else -1  # the kept residuals include the fixed edits
        hooks: list[Hook] = [
            ([layer for layer in fixed.layers if layer > done], fixed)
            for fixed in self._fixed_edits
        ]
        if edit and getattr(edit, "only_where_read", False):
            hooks.append((edit.layers, partial(_where_read, edit, pack)))
        elif edit:
            hooks.append((edit.layers, edit))
        seen: dict[int, Tensor] = {}

        def look(layer: int, hidden: Tensor) -> Tensor:
            seen[layer] = at_slots(hidden, pack.slots(pack.read_nodes)).to(self.model.device)
            return hidden

        hooks += [(watch, look), (list(stores), partial(self._keep, pack, stores))]
        logits = self.model.run(pack, hooks, resume, gradients=gradients)
        residuals = torch.empty(0, len(logits), self.model.width)
        if watch:
            residuals = torch.stack([seen[layer] for layer in watch]).float()
        log_probs = logits.log_softmax(-1, dtype=torch.float32)
        return [self._reading(index, pack, log_probs, residuals) for index in pack.prompts]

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

    def _scores(self, index: int, pack: Pack, log_probs: Tensor) -> Tensor:
        prompt = self.tree.prompts[index]
        scores = [
            log_probs[pack.reads(nodes), list(prompt.sequences[at][prompt.start_of(at) :])].sum()
            for at, nodes in enumerate(self.tree.scored(index))
        ]
        return torch.stack(scores).cpu()

    def _reading(
        self, index: int, pack: Pack, log_probs: Tensor, residuals: Tensor
    ) -> PromptOutput:
        watched = pack.reads(self.tree.watched(index))
        means = residuals[:, watched].mean(1).cpu()
        return PromptOutput(index, self._scores(index, pack, log_probs), log_probs[watched], means)


def _where_read(edit: Edit, pack: Pack, layer: int, hidden: Tensor) -> Tensor:
    is_read = torch.isin(pack.nodes, pack.read_nodes).to(hidden.device)
    return hidden.index_put((is_read,), edit(layer, hidden[is_read]))
