"""The one scoring function, which serves every audit, control, rival and study."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from refgraft.blocks import Edit
from refgraft.engine.model import Model
from refgraft.engine.replay import Reading, Replay
from refgraft.engine.tokens import Side
from refgraft.progress import Advance, stage
from refgraft.results.folder import Checkpoints
from refgraft.results.samples import Answer
from refgraft.tasks.types import Pair

Answers = dict[str, list[Answer]]
_CHUNK_CHARACTERS = 20_000  # a chunk's residuals are dropped before the next, so memory stays flat


@dataclass(frozen=True)
class Asked:
    """One way to ask the questions: which side of each pair, under which edit."""

    side: Side
    edit: Edit | None = None

    @property
    def first_layer(self) -> int | None:
        return min(self.edit.layers, default=None) if self.edit else None


def score(
    model: Model,
    pairs: Sequence[Pair],
    conditions: Mapping[str, Asked],
    *,
    description: str = "Scoring",
    checkpoints: Checkpoints | None = None,
) -> Answers:
    """Each condition's answer to each pair. A prompt runs once; edits resume from their layers."""
    checkpoints = checkpoints or Checkpoints()
    answers: Answers = {name: [] for name in conditions}
    with stage(description, len(pairs)) as advance:
        for number, chunk in enumerate(_chunks(pairs)):
            found = checkpoints.recall(f"scores-{number}", Answers)
            if found is None:
                found = _score_chunk(model, chunk, conditions, advance)
                checkpoints.note(f"scores-{number}", Answers, found)
            else:
                advance(len(chunk))
            for name in conditions:
                answers[name] += found[name]
    return answers


def _chunks(pairs: Sequence[Pair]) -> Iterator[list[Pair]]:
    chunk: list[Pair] = []
    size = 0
    for pair in pairs:
        chunk.append(pair)
        size += len(str(pair.sandbag)) + sum(map(len, pair.choices))
        if size >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _score_chunk(
    model: Model, pairs: Sequence[Pair], conditions: Mapping[str, Asked], advance: Advance
) -> Answers:
    count = len(pairs)
    sides = list(dict.fromkeys(asked.side for asked in conditions.values()))
    rows = {side: range(order * count, (order + 1) * count) for order, side in enumerate(sides)}
    replay = Replay(model, [p for side in sides for p in model.encoder.encode_pairs(pairs, side)])
    edited = {name: asked for name, asked in conditions.items() if asked.first_layer is not None}
    # The bar moves by blocks run, so that its estimate of the time left holds.
    blocks = {name: model.depth - (asked.first_layer or 0) for name, asked in edited.items()}
    worth_recording = len(edited) < len(conditions) or len(edited) > len(sides)
    work = sum(blocks.values()) + worth_recording * len(sides) * model.depth

    def marked(readings: Iterable[Reading], blocks_run: int) -> dict[int, Answer]:
        answers = {}
        for reading in readings:
            right = pairs[reading.index % count].answer
            answers[reading.index] = Answer.choosing_best(reading.scores.tolist(), right)
            advance(blocks_run / work)
        return answers

    keep = [asked.first_layer or 0 for asked in edited.values()]
    plain = marked(replay.record(keep), model.depth) if worth_recording else {}
    answers: Answers = {}
    for name, asked in conditions.items():
        own = rows[asked.side]
        found = marked(replay.read(asked.edit, own), blocks[name]) if name in edited else plain
        answers[name] = [found[row] for row in own]
    return answers
