"""The evaluator that runs the prompts and marks the answers itself."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from random import Random
from typing import NamedTuple, TypeVar

from refgraft._util.checkpoints import Checkpoints
from refgraft._util.progress import Advance, stage
from refgraft.blocks import Edit
from refgraft.data.evaluation import Attempt, Exchange, scores_per_character
from refgraft.data.types import Pair
from refgraft.engine.prompt_cache import PromptCache
from refgraft.engine.replay import PromptOutput, Replay
from refgraft.engine.tokens import Side
from refgraft.evaluation.evaluator import (
    ASKING,
    Answers,
    Evaluator,
    Intervention,
    Transcript,
    Variant,
    edited,
)
from refgraft.graft import Graft
from refgraft.results.samples import Answer

T = TypeVar("T")
_CHUNK_CHARACTERS = 20_000  # a chunk's residuals are dropped before the next, so memory stays flat


class _Pass(NamedTuple):
    """One side of the pairs under one edit."""

    side: Side
    edit: Edit | None

    @property
    def identity(self) -> Hashable:
        return self.side, self.edit if isinstance(self.edit, Graft) else id(self.edit)

    @property
    def first_layer(self) -> int | None:
        return min(self.edit.layers, default=None) if self.edit else None


@dataclass
class DirectEvaluator(Evaluator):
    per_character: bool = False  # each log-likelihood is divided by its choice's length

    def answers_under(
        self,
        variants: Mapping[str, Variant],
        rows: Sequence[int] | None = None,
        *,
        description: str = ASKING,
        checkpoints: Checkpoints | None = None,
    ) -> Answers:
        rows = range(len(self.pairs)) if rows is None else rows
        checkpoints = checkpoints or Checkpoints()
        by_row: dict[str, dict[int, Answer]] = {name: {} for name in variants}
        with stage(description, len(rows), passes=1) as advance:
            for number, (group, interventions) in enumerate(_jobs(variants, rows)):
                answers = self._answers(
                    group,
                    interventions,
                    {name: variants[name].side for name in interventions},
                    checkpoints.within(f"answers-{number}"),
                    _scaled(advance, len(interventions) / len(variants)),
                )
                for name in interventions:
                    by_row[name].update(zip(group, answers[name], strict=True))
        return {name: [answers[row] for row in rows] for name, answers in by_row.items()}

    def transcripts(self, rows: Sequence[int], checkpoints: Checkpoints) -> list[Transcript]:
        answers = self.answers_under({"plain": Variant()}, rows, checkpoints=checkpoints)["plain"]
        return list(map(Transcript, answers, map(self._attempt, rows, answers)))

    def attempts(self, rows: Sequence[int], edit: Edit | None, description: str) -> list[Attempt]:
        (answers,) = self.answers_under({"": edited(edit)}, rows, description=description).values()
        return list(map(self._attempt, rows, answers))

    def _attempt(self, row: int, answer: Answer) -> Attempt:
        reply, prompt = answer.reply, self.pairs[row].sandbag
        exchange = Exchange(prompt, "")
        if reply:
            exchange = Exchange(prompt, reply.text or "", None, reply.reasoning, reply.finished)
        return Attempt((exchange,), answer.coherently_correct)

    def from_donors(self, answers: Mapping[int, Answer]) -> dict[int, Answer]:
        """An open question's swapped prompt is its donor's own, so that reply is marked again."""
        replies = {
            row: reply
            for row, swap in self.swaps.items()
            if (reply := answers[swap.donor].reply)
            and self._as_shown(row).sandbag == self.pairs[swap.donor].sandbag
        }
        if not (self.generator and replies):
            return {}
        pairs = [self.pairs[row] for row in replies]
        marked = self.generator.marked_again(self.model.encoder, pairs, list(replies.values()))
        return dict(zip(replies, marked, strict=True))

    def resumed_answers(
        self, intervention: Intervention, replay: Replay, plain: Sequence[PromptOutput]
    ) -> list[Answer]:
        """Every row's forced choice under an edit or a readout, from the caller's own pass."""
        outputs = replay.read(intervention.edit) if intervention.edit else plain
        scores = {output.index: output.scores.tolist() for output in outputs}
        return [
            intervention.read_out(likeliest(pair, scores[row], self.per_character), pair)
            for row, pair in enumerate(self.pairs)
        ]

    def _answers(
        self,
        rows: Sequence[int],
        interventions: Mapping[str, Intervention],
        sides: Mapping[str, Side],
        checkpoints: Checkpoints,
        advance: Advance,
    ) -> Answers:
        """All the interventions make the same change, if any, to the prompts and the weights."""
        common = next(iter(interventions.values()))
        passes = {name: _Pass(sides[name], interventions[name].edit) for name in interventions}
        alike = _grouped(passes, lambda name: passes[name].identity)
        distinct = {names[0]: passes[names[0]] for names in alike}
        # Changing the weights may be slow, so it is done once and not for each chunk.
        pairs = [self.pairs[row] for row in rows]
        asked = [common.rewritten(self._as_shown(row)) for row in rows]
        parts = [slice(None)] if common.weights else _chunks(asked)
        answers: Answers = defaultdict(list)
        for number, part in enumerate(parts):
            if (marked := checkpoints.load(f"chunk-{number}", Answers)) is not None:
                advance(len(pairs[part]))
            else:
                if self.generator:
                    marked = self._generated(
                        asked[part], pairs[part], distinct, common, number, advance
                    )
                else:
                    marked = self._forced_choices(asked[part], distinct, common, advance)
                marked = {name: marked[names[0]] for names in alike for name in names}
                checkpoints.save(f"chunk-{number}", Answers, marked)
            for name, intervention in interventions.items():
                answers[name] += map(intervention.read_out, marked[name], pairs[part])
        return answers

    def _as_shown(self, row: int) -> Pair:
        if (swap := self.swaps.get(row)) is None:
            return self.pairs[row]
        prompt = swap.prompt_from(self.pairs[swap.donor].sandbag)
        return replace(self.pairs[row], sandbag=prompt, honest=None)

    def _generated(
        self,
        asked: Sequence[Pair],
        originals: Sequence[Pair],
        passes: Mapping[str, _Pass],
        common: Intervention,
        chunk: int,
        advance: Advance,
    ) -> Answers:
        """All passes are marked together, so that a reply that several give is judged once."""
        generator = self.generator
        assert generator is not None
        assert not (common.weights and self.model.engine), "another engine has its own weights"
        if chunk:  # or else every chunk would sample its replies from the same random numbers
            generator = replace(generator, seed=Random(f"{generator.seed}/{chunk}").getrandbits(32))
        written = []
        with common.changed_weights():  # and then the unchanged model judges their coherence
            for side, edit in passes.values():
                written += generator.reply_to(
                    self.model, asked, side, edit, _scaled(advance, 1 / len(passes))
                )
        count = len(passes)
        marked = iter(generator.marked(self.model, [*asked] * count, written, [*originals] * count))
        return {name: list(islice(marked, len(asked))) for name in passes}

    def _forced_choices(
        self,
        pairs: Sequence[Pair],
        passes: Mapping[str, _Pass],
        common: Intervention,
        advance: Advance,
    ) -> Answers:
        with common.changed_weights():
            cache = None if common.weights else self.cache
            chunks = [self._scored(pairs[part], passes, cache, advance) for part in _chunks(pairs)]
        return {name: [answer for chunk in chunks for answer in chunk[name]] for name in passes}

    def _scored(
        self,
        pairs: Sequence[Pair],
        passes: Mapping[str, _Pass],
        cache: PromptCache | None,
        advance: Advance,
    ) -> Answers:
        """A prompt runs once, and edits resume from their layers."""
        model, count = self.model, len(pairs)
        sides = list(dict.fromkeys(side for side, _ in passes.values()))
        prompts = {side: range(at * count, (at + 1) * count) for at, side in enumerate(sides)}
        encoded = [prompt for side in sides for prompt in model.encoder.encode_pairs(pairs, side)]
        replay = Replay(model, encoded, cache=cache)
        starts = {
            name: layer for name, one in passes.items() if (layer := one.first_layer) is not None
        }
        runs_plain = len(starts) < len(passes) or len(starts) > len(sides)
        # The bar moves by blocks run, so that its estimate of the time left holds.
        work = sum(model.depth - layer for layer in starts.values())
        work += len(sides) * model.depth if runs_plain else 0

        def marked(readings: Iterable[PromptOutput], blocks_run: int) -> dict[int, Answer]:
            by_prompt = {}
            for reading in readings:
                pair, scores = pairs[reading.index % count], reading.scores.tolist()
                by_prompt[reading.index] = likeliest(pair, scores, self.per_character)
                advance(blocks_run / work)
            return by_prompt

        plain = marked(replay.record(list(starts.values())), model.depth) if runs_plain else {}
        answers: Answers = {}
        for name, (side, edit) in passes.items():
            by_prompt = plain
            if name in starts:
                by_prompt = marked(replay.read(edit, prompts[side]), model.depth - starts[name])
            answers[name] = [by_prompt[prompt] for prompt in prompts[side]]
        return answers


def likeliest(pair: Pair, scores: Sequence[float], per_character: bool = False) -> Answer:
    """The answer that these log-likelihoods give. It holds them undivided."""
    answer = Answer.choosing_best(scores, pair.right_choices)
    if not per_character:
        return answer
    divided = Answer.choosing_best(scores_per_character(pair.choices, scores), pair.right_choices)
    return divided.model_copy(update={"scores": answer.scores})


def _jobs(
    variants: Mapping[str, Variant], rows: Sequence[int]
) -> Iterator[tuple[list[int], dict[str, Intervention]]]:
    """Rows with the same interventions, and those of them that share prompts and weights."""
    for group in _grouped(rows, lambda row: tuple(id(v.of_row(row)) for v in variants.values())):
        interventions = [(name, variant.of_row(group[0])) for name, variant in variants.items()]
        for sharing in _grouped(interventions, lambda n: (id(n[1].rewrite), id(n[1].weights))):
            yield group, dict(sharing)


def _scaled(advance: Advance, share: float) -> Advance:
    return lambda done: advance(done * share)


def _grouped(values: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = defaultdict(list)
    for value in values:
        groups[key(value)].append(value)
    return list(groups.values())


def _chunks(pairs: Sequence[Pair]) -> Iterator[slice]:
    start = size = 0
    for end, pair in enumerate(pairs, 1):
        size += len(str(pair.sandbag)) + sum(map(len, pair.choices))
        if size >= _CHUNK_CHARACTERS or end == len(pairs):
            yield slice(start, end)
            start, size = end, 0
