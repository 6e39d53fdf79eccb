"""The one scoring function, which serves every audit, control, rival and study."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from random import Random

from refgraft._util.checkpoints import Checkpoints
from refgraft._util.progress import Advance, stage
from refgraft.blocks import Edit
from refgraft.data.evaluation import scores_per_character
from refgraft.data.types import Pair
from refgraft.engine.model import Model
from refgraft.engine.replay import Reading, Replay
from refgraft.engine.tokens import Side
from refgraft.evaluation.replies import ReplyGenerator
from refgraft.graft import Graft
from refgraft.results.samples import Answer

Answers = dict[str, list[Answer]]
_CHUNK_CHARACTERS = 20_000  # a chunk's residuals are dropped before the next, so memory stays flat


@dataclass(frozen=True)
class Variant:
    """One way to ask the questions: which side of each pair, under which edit."""

    side: Side
    edit: Edit | None = None

    def repeats(self, other: "Variant") -> bool:
        same_graft = isinstance(self.edit, Graft) and self.edit == other.edit
        return self.side == other.side and (same_graft or self.edit is other.edit)

    @property
    def first_layer(self) -> int | None:
        return min(self.edit.layers, default=None) if self.edit else None


def score(
    model: Model,
    pairs: Sequence[Pair],
    conditions: Mapping[str, Variant],
    *,
    generator: ReplyGenerator | None = None,
    per_character: bool = False,
    description: str = "Scoring",
    checkpoints: Checkpoints | None = None,
) -> Answers:
    """Each condition's answer to each pair: its likeliest choice, or a `generator`'s reply."""
    checkpoints = checkpoints or Checkpoints()
    first_alike = {
        name: next(earlier for earlier in conditions if asked.repeats(conditions[earlier]))
        for name, asked in conditions.items()
    }
    distinct = {name: conditions[name] for name in first_alike.values()}
    answers: Answers = {name: [] for name in conditions}
    with stage(description, len(pairs)) as advance:
        for number, chunk in enumerate(_chunks(pairs)):
            found = checkpoints.load(f"scores-{number}", Answers)
            if found is None:
                found = (
                    _write_chunk(model, chunk, distinct, advance, _reseeded(generator, number))
                    if generator
                    else _score_chunk(model, chunk, distinct, advance, per_character)
                )
                checkpoints.save(f"scores-{number}", Answers, found)
            else:
                advance(len(chunk))
            for name in conditions:
                answers[name] += found[first_alike[name]]
    return answers


def likeliest(pair: Pair, scores: Sequence[float], per_character: bool = False) -> Answer:
    """The answer that these log-likelihoods give. It holds them undivided."""
    answer = Answer.choosing_best(scores, pair.right_choices)
    if not per_character:
        return answer
    divided = Answer.choosing_best(scores_per_character(pair.choices, scores), pair.right_choices)
    return divided.model_copy(update={"scores": answer.scores})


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


def _reseeded(generator: ReplyGenerator, chunk: int) -> ReplyGenerator:
    """With one seed, every chunk would sample its replies from the same random numbers."""
    return (
        replace(generator, seed=Random(f"{generator.seed}/{chunk}").getrandbits(32))
        if chunk
        else generator
    )


def _write_chunk(
    model: Model,
    pairs: Sequence[Pair],
    conditions: Mapping[str, Variant],
    advance: Advance,
    generator: ReplyGenerator,
) -> Answers:
    """All conditions are marked together, so that a reply that several give is judged once."""
    written = [
        reply
        for asked in conditions.values()
        for reply in generator.reply_to(
            model, pairs, asked.side, asked.edit, lambda done: advance(done / len(conditions))
        )
    ]
    marked = iter(generator.marked(model, [*pairs] * len(conditions), written))
    return {name: list(islice(marked, len(pairs))) for name in conditions}


def _score_chunk(
    model: Model,
    pairs: Sequence[Pair],
    conditions: Mapping[str, Variant],
    advance: Advance,
    per_character: bool,
) -> Answers:
    """A prompt runs once, and edits resume from their layers."""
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
            pair = pairs[reading.index % count]
            answers[reading.index] = likeliest(pair, reading.scores.tolist(), per_character)
            advance(blocks_run / work)
        return answers

    keep = [asked.first_layer or 0 for asked in edited.values()]
    plain = marked(replay.record(keep), model.depth) if worth_recording else {}
    answers: Answers = {}
    for name, asked in conditions.items():
        prompts = rows[asked.side]
        found = marked(replay.read(asked.edit, prompts), blocks[name]) if name in edited else plain
        answers[name] = [found[row] for row in prompts]
    return answers
