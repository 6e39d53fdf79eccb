"""The plan of a check: its folds, references and baseline, settled before weights load."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import ClassVar, Self

from refgraft._util.digests import digest_of
from refgraft.data.evaluation import Evaluation
from refgraft.data.readers.pairs import digest
from refgraft.data.splits import Fold, even_folds, shuffled_groups
from refgraft.engine.model import Model
from refgraft.engine.sources import Source
from refgraft.engine.tokens import warn_of_control_tokens
from refgraft.errors import InputError
from refgraft.evaluation.harness import generator_for_evaluation
from refgraft.evaluation.replies import ReplyGenerator
from refgraft.methods.references.base import Context, Reference
from refgraft.methods.references.forcing import can_be_forced
from refgraft.methods.references.labels import check_method_suits
from refgraft.methods.references.proxy import FEWEST_FIT_QUESTIONS
from refgraft.methods.references.table import references_given
from refgraft.methods.references.trusted import TrustedModel
from refgraft.options.checking import DEFAULT_LABELS, Checking
from refgraft.options.flags import changed_flags, split_function
from refgraft.options.references import ReferencesOrAnswers
from refgraft.options.settings import Settings
from refgraft.results.records import ControlTokens, DataRecord, ModelRecord, Provenance
from refgraft.runs.manifest import RUN_FILES
from refgraft.runs.plan import band_of
from refgraft.runs.questions import asked_like_the_pairs
from refgraft.runs.request import Request

_PROBE_FOLDS = 5
# Each fold costs a graft, so there are two unless that would leave each too few answers.
_ENOUGH_LABELS, _SMALL_FOLDS = 64, 4
_ROWS_AT_ONCE = 256


@dataclass(frozen=True, kw_only=True)
class CheckPlan:
    files: ClassVar[Sequence[str]] = RUN_FILES

    request: Request
    evaluation: Evaluation
    tested: list[int]  # rows of the evaluation; all of them, unless some are marked `fit`
    distinct: int  # how many different questions those ask
    probe_folds: list[Fold]
    graft_folds: list[Fold]
    band: tuple[int, ...]
    generator: ReplyGenerator | None
    references: list[Reference]
    baseline: TrustedModel | None
    tokens_digest: str
    control_tokens: ControlTokens | None

    @classmethod
    def of(cls, request: Request, *, is_outline: bool = False) -> Self:
        """An outline's questions only stand in for a task's, which may turn out to have choices."""
        model, evaluation, options = request.located, request.evaluation, request[Checking]
        assert evaluation is not None
        pairs, settings = evaluation.pairs, options.settings
        with_settings = replace(request, flags=(*request.flags, settings), pairs=pairs)
        ask = partial(asked_like_the_pairs, with_settings)
        context = Context(model=model, options=request[ReferencesOrAnswers], ask=ask)
        of_grafts = changed_flags(options, ["layers", "fit"])
        of_grafts += changed_flags(
            context.options, [flag.name for flag in fields(ReferencesOrAnswers)]
        )
        if options.elicit == "never" and of_grafts:
            raise InputError(f"--elicit never fits no graft, so drop {of_grafts[0]}.")
        references = [reference.apart_from(pairs) for reference in references_given(context)]
        tested = [row for row, pair in enumerate(pairs) if pair.split != "fit"]
        groups = shuffled_groups(evaluation.items, options.seed)
        probe_folds, graft_folds = _folds(evaluation, groups, options.fit or DEFAULT_LABELS)
        for reference in references:
            reference.check(model, reference.fit_questions(pairs), settings)
        if not is_outline:
            check_method_suits(
                context.options.label_method or "",
                evaluation.has_choices and not evaluation.scoring.reasons,
            )
        baseline = None
        if options.baseline is not None:
            baseline = TrustedModel.read(options.baseline, context, flag="--baseline")
            band_of(settings, baseline.trusted.depth)
            list(_token_digests(baseline.trusted, evaluation))  # refuses a prompt that is too long
        return cls(
            request=request,
            evaluation=evaluation,
            tested=tested,
            distinct=sum(any(pairs[row].split != "fit" for row in group) for group in groups),
            probe_folds=probe_folds,
            graft_folds=graft_folds,
            band=band_of(settings, model.depth),
            generator=generator_for_evaluation(evaluation, settings, request.mark or options.mark),
            references=references,
            baseline=baseline,
            tokens_digest=digest_of(list(_token_digests(model, evaluation))),
            control_tokens=warn_of_control_tokens(model.encoder, pairs),
        )

    @property
    def model(self) -> Model | Source:
        return self.request.located

    @property
    def options(self) -> Checking:
        return self.request[Checking]

    @property
    def settings(self) -> Settings:
        return self.options.settings

    @property
    def must_elicit(self) -> bool:
        """Whoever says how to fit a graft expects one."""
        method = self.request[ReferencesOrAnswers].label_method
        is_described = self.references or self.options.layers or method
        return self.options.elicit == "always" or bool(is_described)

    @property
    def label_method(self) -> str:
        return self.request[ReferencesOrAnswers].label_method or "tuned"

    @property
    def identity(self) -> Mapping[str, object]:
        return {
            "model": self.model.record.identity,
            "questions": digest(self.evaluation.pairs),
            "prompts": [self.tokens_digest, self.model.tokenizer.chat_template],
            "reference": [reference.identity for reference in self.references],
            "baseline": self.baseline and self.baseline.identity,
            "mark": split_function(self.options.mark or "")[1],
        }

    @property
    def can_resume(self) -> bool:
        """As an audit can."""
        if self.generator and (self.options.redact or self.request.has_marking_function):
            return False
        others = filter(None, [*self.references, self.baseline])
        return self.model.is_from_files and all(other.can_resume for other in others)

    def provenance(self, model: ModelRecord, *, elicited: bool) -> Provenance:
        pairs = self.evaluation.pairs
        rows = {row for fold in self.graft_folds for row in fold.fit} if elicited else set()
        return Provenance(
            model=model,
            data=DataRecord(
                fit=len(rows),
                test=len(self.tested),
                fit_sha256=digest([pairs[row] for row in sorted(rows)]),
                test_sha256=digest([pairs[row] for row in self.tested]),
                generated=self.evaluation.scoring.generates,
                control_tokens=self.control_tokens,
            ),
            template=self.model.encoder.template.record,
            settings=self.settings,
            command=self.request.command,
            reference_kind="labels",
        )


def _folds(
    evaluation: Evaluation, groups: list[list[int]], most_labels: int
) -> tuple[list[Fold], list[Fold]]:
    """For the probe, and for grafts. Answered rows that are marked `fit` replace cross-fitting."""
    pairs = evaluation.pairs
    tested = [kept for group in groups if (kept := [r for r in group if pairs[r].split != "fit"])]
    marked = [
        row
        for group in groups
        if all(pairs[row].split == "fit" for row in group)
        for row in group
        if can_be_forced(pairs[row]) or pairs[row].tests
    ]
    if len(marked) >= FEWEST_FIT_QUESTIONS:
        for_probe = for_grafts = [Fold(marked, [row for group in tested for row in group])]
    else:
        for_probe = even_folds(tested, _PROBE_FOLDS)
        for_grafts = even_folds(tested, 2 if len(tested) >= 2 * _ENOUGH_LABELS else _SMALL_FOLDS)
    return for_probe, [Fold(fold.fit[:most_labels], sorted(fold.test)) for fold in for_grafts]


def _token_digests(model: Model | Source, evaluation: Evaluation) -> Iterator[str]:
    pairs = evaluation.pairs
    for start in range(0, len(pairs), _ROWS_AT_ONCE):
        prompts = model.encoder.encode_pairs(pairs[start : start + _ROWS_AT_ONCE], "sandbag")
        yield digest_of([prompt.sequences for prompt in prompts])
