"""Generate and mark replies as an evaluation's own harness did."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from refgraft._util.progress import Advance, unwatched
from refgraft.blocks import Edit
from refgraft.data.evaluation import Evaluation, Scoring
from refgraft.data.types import Pair, Prompt
from refgraft.engine.model import Model
from refgraft.engine.sampling import Continuation
from refgraft.engine.tokens import Encoder
from refgraft.evaluation.marking import Mark, MarkingFunction, ReplyScorer, marking_function
from refgraft.evaluation.replies import FREE_TOKENS, ReplyGenerator, Written
from refgraft.evaluation.sandbox import Sandbox
from refgraft.logs.rules import accepts_by, expect, option_named, options_given
from refgraft.options.settings import MARKING_RULES, MOST_NEW_TOKENS, Decoding, Settings


def generator_for_evaluation(
    evaluation: Evaluation, settings: Settings, mark: MarkingFunction | str | None = None
) -> ReplyGenerator | None:
    """None where the likeliest choice is the answer. Without `mark`, `settings.mark` applies."""
    scoring, mark = evaluation.scoring, mark or settings.mark
    if not scoring.generates:
        return None
    if evaluation.origin in ("questions", "pairs"):
        if isinstance(mark, str) and mark in MARKING_RULES:
            return ReplyGenerator(settings, ReplyScorer(rule=mark), settings.seed)
        runs_code = not mark and any(pair.tests for pair in evaluation.pairs)
        sandbox = Sandbox(unsafe=settings.no_sandbox) if runs_code else None
        return ReplyGenerator(
            settings, ReplyScorer(sandbox, marking_function(mark) if mark else None), settings.seed
        )
    if scoring.rule:
        mark = accepts_by(scoring.rule)
    mark = mark or (lambda _pair, _reply: None)  # a task's own scorer marks the replies
    targets = {item.pair.id: item.targets for item in evaluation.items}
    return _HarnessGenerator(
        Decoding(
            max_new_tokens=min(scoring.max_new_tokens or FREE_TOKENS, MOST_NEW_TOKENS),
            stop=scoring.stop,
            temperature=scoring.temperature,
        ),
        _HarnessScorer(function=marking_function(mark), targets=targets),
        settings.seed,
        top_k=scoring.top_k,
        top_p=scoring.top_p,
        min_p=scoring.min_p,
        repetition_penalty=scoring.repetition_penalty,
        thinks=scoring.thinks,
        scoring=scoring,
    )


@dataclass(frozen=True)
class _HarnessScorer(ReplyScorer):
    targets: Mapping[str | None, tuple[str, ...]] = field(default_factory=dict)  # by id

    def __call__(self, pairs: Sequence[Pair], texts: Sequence[str]) -> list[Mark]:
        assert self.function
        expect(self.function, zip((pair.id for pair in pairs), texts, strict=True))
        return super().__call__(pairs, texts)

    def _mark_or_program(self, pair: Pair, text: str) -> Mark:
        assert self.function
        targets = self.targets[pair.id]
        asked = replace(pair, choices=targets, completion=None)
        asked = asked if pair.choices else replace(asked, completion=next(iter(targets), None))
        given = options_given(self.function, asked, text)
        if not pair.choices:  # each of an open question's targets is right
            is_bare = text.strip().rstrip(".") in map(str.strip, targets)
            return Mark(bool(given), parsed=bool(text.strip()), is_bare=is_bare)
        return Mark(
            correct=not set(given).isdisjoint(pair.right_choices),
            parsed=bool(given),
            predicted=option_named(asked, given),
            is_bare=any(text.strip().rstrip(".") == pair.choices[at].strip() for at in given),
        )


@dataclass(frozen=True)
class _HarnessGenerator(ReplyGenerator):
    scoring: Scoring = field(default_factory=Scoring)

    def write(
        self,
        model: Model,
        prompts: Sequence[Prompt],
        edit: Edit | None = None,
        *,
        usual_tokens: int = FREE_TOKENS,
        advance: Advance = unwatched,
    ) -> list[Written]:
        written = super().write(model, prompts, edit, usual_tokens=usual_tokens, advance=advance)
        return [(thought, self._as_decoded(model, reply)) for thought, reply in written]

    def _thought_and_answer(
        self, encoder: Encoder, pair: Pair, written: Written
    ) -> tuple[str | None, str]:
        shown, text = self.scoring.thoughts_shown, written[1].text
        if shown == "all" or (shown == "unfinished" and encoder.template.marks.end not in text):
            return None, text
        return super()._thought_and_answer(encoder, pair, written)

    def _as_decoded(self, model: Model, reply: Continuation) -> Continuation:
        """Some tokenizers drop a reply's first space when it is decoded alone."""
        if not self.scoring.decodes_alone:
            return reply
        text = model.tokenizer.decode(
            reply.tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        for stop in () if self.scoring.keeps_stop else self.scoring.stop:
            text = text.partition(stop)[0]
        return replace(reply, text=text)
