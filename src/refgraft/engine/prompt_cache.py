"""Keep what prompts leave above one block, so that a later pass need not run their questions again.

An edit at that block or later changes nothing below it, so its output is kept. A reply-side edit
changes nothing of the question either, so the later blocks' keys and values are kept too.
"""

import hashlib
import math
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from refgraft.engine import devices
from refgraft.engine.model import Model
from refgraft.engine.packing import Nodes, Pack, Tree
from refgraft.engine.shortcuts import Hook, Resume, at_slots
from refgraft.engine.tokens import Encoded

_OUTPUT = "output"
_DISK_SHARE = 0.25  # of the free space
Part = str | tuple[int, str]  # the block's output, or a later block's "keys" or "values"


class _InFile(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(eq=False)
class _Pass:
    """What one pass left. Each part has a row for each of its nodes."""

    place: str  # "device", "host" or "file"
    has_keys: bool
    parts: dict[Part, Tensor | _InFile] = field(default_factory=dict)


class Kept(NamedTuple):
    source: _Pass
    rows: Nodes  # of a sequence's tokens, in that pass


class Recording(NamedTuple):
    """For a pass to run with. Afterwards `kept` has each of its sequences."""

    hooks: Sequence[Hook] = ()
    cache: Cache | None = None
    kept: Mapping[bytes, Kept] = {}


class PromptCache:
    """It holds only for the weights that it was filled under, and what has no room is run again.

    A CPU's is a nameless temporary file, which the system keeps in memory while it has room.
    """

    def __init__(self, model: Model, block: int, *, keeps_keys: bool) -> None:
        self.model, self.block, self.keeps_keys = model, block, keeps_keys
        self._kept: dict[bytes, Kept] = {}
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (`close` ends it)
        if model.device.type == "cpu":
            self._room = {"file": shutil.disk_usage(tempfile.gettempdir()).free * _DISK_SHARE}
        else:
            self._room = {
                "device": devices.free_bytes(model.device) / 4,
                "host": devices.host_room(),
            }

    def close(self) -> None:
        self._kept, self._room = {}, {}
        self._file.close()

    def find(self, prompt: Encoded, extra: Mapping[bytes, Kept] = {}) -> list[Kept] | None:
        """One for each of its sequences, unless any is missing."""
        found = []
        for key, tokens in zip(_keys_of(prompt), prompt.fed, strict=True):
            kept = extra.get(key) or self._kept.get(key)
            if kept is None or len(kept.rows) < len(tokens):
                return None
            found.append(kept)
        return found

    def has_keys(self, prompt: Encoded) -> bool:
        found = self.find(prompt)
        return bool(found and all(kept.source.has_keys for kept in found))

    @contextmanager
    def recording(
        self, tree: Tree, pack: Pack, *, with_keys: bool, is_needed: bool = False
    ) -> Iterator[Recording]:
        """One that `is_needed` is made even if there is no room to keep it afterwards."""
        model, count = self.model, len(pack.distinct_nodes)
        size = count * model.width * model.dtype.itemsize
        if with_keys := with_keys and self.keeps_keys:
            size += count * model.token_bytes * (model.depth - self.block - 1) // model.depth
        place = next((place for place, room in self._room.items() if size <= room), None)
        if place is None and not is_needed:
            yield Recording()
            return
        source = _Pass(place or "device", with_keys)

        def keep_output(_layer: int, hidden: Tensor) -> Tensor:
            self._keep(source, _OUTPUT, at_slots(hidden, pack.distinct_slots))
            return hidden

        def keep_keys(layer: int, kind: str, states: Tensor) -> Tensor:
            if layer > self.block:
                by_slot = states.transpose(1, 2).flatten(0, 1)
                self._keep(source, (layer, kind), by_slot[pack.distinct_slots.to(states.device)])
            return states

        nodes = pack.distinct_nodes.numpy()
        kept = {
            key: Kept(source, np.searchsorted(nodes, path).astype(np.int32))
            for index in pack.prompts
            for key, path in zip(_keys_of(tree.prompts[index]), tree.paths[index], strict=True)
        }
        cache = _cache_of(model.depth, 0, keep_keys) if with_keys else None
        yield Recording([([self.block], keep_output)], cache, kept)
        if place:
            self._room[place] = max(0, self._room[place] - size)
            self._kept |= kept

    def forget(self, prompt: Encoded) -> None:
        for key in _keys_of(prompt):
            self._kept.pop(key, None)

    def resumed(
        self, tree: Tree, pack: Pack, extra: Mapping[bytes, Kept] = {}
    ) -> tuple[Resume, Cache | None] | None:
        """Where a pass over this pack can start, and the keys and values of its `earlier` nodes."""
        places: dict[int, tuple[_Pass, int]] = {}
        for index in pack.prompts:
            if (found := self.find(tree.prompts[index], extra)) is None:
                return None
            for path, (source, rows) in zip(tree.paths[index], found, strict=True):
                places |= {
                    n: (source, r) for n, r in zip(path.tolist(), rows.tolist(), strict=False)
                }
        outputs = self._reader(places, pack.nodes.flatten())(_OUTPUT, self.model.device)
        resume = Resume(self.block, outputs.view(*pack.nodes.shape, -1))
        if pack.earlier is None or not len(pack.earlier):
            return resume, None
        read = self._reader(places, pack.earlier)

        def after_the_earlier(layer: int, kind: str, states: Tensor) -> Tensor:
            return torch.cat([read((layer, kind), states.device).transpose(0, 1)[None], states], 2)

        return resume, _cache_of(self.model.depth, len(pack.earlier), after_the_earlier)

    def _reader(
        self, places: Mapping[int, tuple[_Pass, int]], nodes: Tensor
    ) -> Callable[[Part, torch.device], Tensor]:
        """It reads a part only when a block asks for it, so that one is in memory at a time."""
        wanted: dict[_Pass, list[tuple[int, int]]] = defaultdict(list)
        for slot, node in enumerate(nodes.tolist()):
            source, row = places[node]
            wanted[source].append((slot, row))
        rows = {source: np.array([row for _, row in both]) for source, both in wanted.items()}
        order = torch.tensor([slot for both in wanted.values() for slot, _ in both]).argsort()

        def read(part: Part, device: torch.device) -> Tensor:
            pieces = [self._read(source.parts[part], rows[source]).to(device) for source in rows]
            return torch.cat(pieces)[order.to(device)] if pieces[1:] else pieces[0]

        return read

    def _keep(self, source: _Pass, part: Part, rows: Tensor) -> None:
        if source.place != "file" or not self._room["file"]:
            source.parts[part] = rows.cpu() if source.place == "host" else rows
            return
        content = rows.contiguous().view(torch.uint8).numpy()
        try:
            source.parts[part] = _InFile(self._file.seek(0, 2), tuple(rows.shape), rows.dtype)
            content.tofile(self._file)
        except OSError:  # another program has filled the disk, so this is the last pass to be kept
            source.parts[part], self._room["file"] = rows, 0

    def _read(self, part: Tensor | _InFile, rows: Nodes) -> Tensor:
        if isinstance(part, Tensor):
            return part[torch.from_numpy(rows).to(part.device)]
        count, *row = part.shape
        size = math.prod(row) * part.dtype.itemsize
        mapped = np.memmap(self._file, np.uint8, "r", part.offset, (count, size))
        return torch.from_numpy(mapped[rows]).view(part.dtype).view(-1, *row)


def _keys_of(prompt: Encoded) -> Iterator[bytes]:
    for tokens in prompt.sequences:
        yield hashlib.blake2b(np.array(tokens).tobytes(), digest_size=16).digest()


def _cache_of(depth: int, length: int, change: Callable[[int, str, Tensor], Tensor]) -> Cache:
    return Cache(layers=[_Layer(length, partial(change, layer)) for layer in range(depth)])


class _Layer(DynamicLayer):
    """It holds nothing itself, so a checkpointed block can run again."""

    def __init__(self, length: int, change: Callable[[str, Tensor], Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._length, self._change = length, change

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        return self._change("keys", key_states), self._change("values", value_states)

    def get_seq_length(self, *_: Any) -> int:
        return self._length
