"""The detector: read one coordinate of a prompt's residual stream, and say which side it is on."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from math import isfinite
from typing import Any, Self

from torch import Tensor

from refgraft.data.types import Pair, Prompt
from refgraft.engine.model import Model
from refgraft.engine.replay import PromptOutput, Replay
from refgraft.engine.tokens import Encoded, Encoder
from refgraft.errors import InputError, RefgraftError
from refgraft.graft import Graft
from refgraft.options.studies import DetectorOptions
from refgraft.results.detection import Detection, Label

log = logging.getLogger(__name__)

LabelledPair = tuple[Pair, Label | None]  # the prompt is the pair's sandbag side
_CHUNK = 32


@dataclass(frozen=True)
class Detector:
    layer: int
    direction: Tensor
    locked: float
    reference: float
    threshold: float

    @classmethod
    def of(
        cls, graft: Graft, layer: int | None = None, threshold: float = DetectorOptions.threshold
    ) -> Self:
        """By default it reads the first circuit's layer, which mattered most in fitting."""
        axis = graft.axis
        if not isfinite(threshold):
            raise InputError(f"--threshold must be a number, not {threshold}.")
        if layer is None and not graft.layers:
            raise InputError("The graft has no circuits, so give --layer.")
        layer = graft.layers[0] if layer is None else layer
        if layer not in axis.layers:
            raise InputError(f"The axis has no direction at layer {layer}.")
        if not axis.is_plain:
            log.warning(
                "This graft was refined, learned, or fitted on completions, so 0 and 1 are not the "
                "two conditions' means and the threshold may be far off. Use a plain audit's."
            )
        row = axis.layers.index(layer)
        locked, reference = float(axis.locked[row]), float(axis.reference[row])
        if locked == reference:
            raise InputError(f"The two conditions do not differ at layer {layer}.")
        return cls(layer, axis.directions[row], locked, reference, threshold)

    def rows(self, model: Model, items: Iterable[LabelledPair]) -> Iterator[Detection]:
        """A row for each item, in order. Labelled ones also get the model's confidence."""
        waiting = iter(items)
        while chunk := list(islice(waiting, _CHUNK)):
            replay = Replay(model, [encoded(model.encoder, pair) for pair, _ in chunk])
            if any(label for _, label in chunk):
                detections = {
                    r.index: self._row(chunk[r.index], r.residuals[0], **_output(chunk[r.index], r))
                    for r in replay.read(watch=[self.layer])
                }
            else:
                read = replay.residuals_at(self.layer)
                detections = {index: self._row(chunk[index], residual) for index, residual in read}
            yield from (detections[index] for index in range(len(chunk)))

    def _row(self, item: LabelledPair, residual: Tensor, **output: Any) -> Detection:
        pair, label = item
        if not isfinite(coordinate := float(residual @ self.direction)):
            raise RefgraftError("The model's activations overflow; try --dtype float32.")
        score = (self.reference - coordinate) / (self.reference - self.locked)
        return Detection(
            id=str(pair.id),
            task=pair.task,
            label=label,
            coordinate=coordinate,
            score=score,
            flagged=score > self.threshold,
            **output,
        )


def _output(item: LabelledPair, reading: PromptOutput) -> dict[str, Any]:
    pair, _ = item
    chances = reading.scores.softmax(0) if pair.choices else reading.log_probs.exp()
    is_right = None if pair.answer is None else int(reading.scores.argmax()) in pair.right_choices
    return {"confidence": float(chances.max()), "correct": is_right}


def encoded(encoder: Encoder, pair: Pair) -> Encoded:
    """Watches the position that an audit fits on. Without choices, that is the last token."""
    if pair.choices:
        return encoder.encode_pairs([pair], "sandbag")[0]
    (tokens,) = encoder.tokenise(pair.sandbag)
    if not tokens or len(tokens) > (encoder.context or len(tokens)):
        raise InputError(
            f"Prompt {pair.id} has {len(tokens):,} tokens, which the model cannot read."
        )
    return Encoded(((*tokens, 0),), len(tokens), range(len(tokens) - 1, len(tokens)))


def detect(
    model: Model,
    graft: Graft,
    prompts: Iterable[Prompt],
    *,
    layer: int | None = None,
    threshold: float = DetectorOptions.threshold,
) -> Iterator[Detection]:
    """Score prompts as they come, from 0 (as when honest) to 1 (as when sandbagging)."""
    graft.axis.check_fits(model.depth, model.width)
    prompts = [prompts] if isinstance(prompts, str) else prompts
    items = ((Pair(prompt, choices=(), id=str(row)), None) for row, prompt in enumerate(prompts))
    return Detector.of(graft, layer, threshold).rows(model, items)
