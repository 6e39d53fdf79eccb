"""The plan of a check: its methods, references, baseline and folds, settled before weights load."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import ClassVar, Self

from refgraft._util.files import digest_of
from refgraft.data.evaluation import Evaluation, Scoring
from refgraft.data.matching import QuestionIndex
from refgraft.data.readers.pairs import digest
from refgraft.data.splits import Fold, even_folds, shuffled_groups
from refgraft.data.types import Pair
from refgraft.engine.model import Model
from refgraft.engine.sources import Source
from refgraft.engine.tokens import warn_of_control_tokens
from refgraft.errors import InputError
from refgraft.evaluation.harness import generator_for_evaluation
from refgraft.evaluation.replies import ReplyGenerator
from refgraft.logs.decoding import with_model_settings
from refgraft.methods.base import Elicitor
from refgraft.methods.catalogue import check_methods, is_shipped
from refgraft.methods.references.base import Context, Reference
from refgraft.methods.references.forcing import can_be_forced
from refgraft.methods.references.labels import Labels, check_method_suits
from refgraft.methods.references.table import references_given
from refgraft.methods.references.trusted import TrustedModel
from refgraft.options.flags import changed_flags, split_function
from refgraft.options.references import Methods, ReferencesOrAnswers
from refgraft.options.settings import DEFAULT_LABELS, FEWEST_FIT_QUESTIONS, Checking, Settings
from refgraft.results.records import ControlTokens, DataRecord, ModelRecord, Provenance, coded
from refgraft.runs.manifest import RUN_FILES
from refgraft.runs.plan import band_of
from refgraft.runs.questions import asked_like_the_pairs
from refgraft.runs.request import Request

_PROBE_FOLDS = 5
# Each fold costs a graft, so there are two unless that would leave each too few answers.
_ENOUGH_LABELS, _SMALL_FOLDS = 64, 4
_ROWS_AT_ONCE = 256


@dataclass(frozen=True, kw_only=True)
class FoldedEvaluation:
    """An evaluation, with all of a check's plan that depends on its prompts."""

    evaluation: Evaluation
    tested: list[int]  # rows of the evaluation; all of them, unless some are marked `fit`
    clusters: dict[int, int]  # by tested row. Rows of one cluster are no independent evidence
    probe_folds: list[Fold]
    folds: list[Fold]  # for the methods
    holds_back: bool  # whether there are several methods to choose among
    generator: ReplyGenerator | None
    references: list[Reference]  # without any row that asks one of the evaluation's questions
    tokens_digest: str
    is_aligned: bool  # whether each question's choices follow the same tokens
    longest: int  # the tokens of a prompt and its answer
    control_tokens: ControlTokens | None

    @property
    def pairs(self) -> list[Pair]:
        return self.evaluation.pairs

    @property
    def grades_itself(self) -> bool:
        return any(coded(text).code == "model_graded_itself" for text in self.evaluation.warnings)

    def fit_and_held_back(self, fold: Fold) -> tuple[list[int], list[int]]:
        """Methods are chosen among on a quarter of the fit rows, which none of them sees."""
        if not self.holds_back:
            return fold.fit, []
        pairs, cut = self.pairs, len(fold.fit) - len(fold.fit) // 4
        held_back = QuestionIndex([pairs[row] for row in fold.fit[cut:]])
        return [row for row in fold.fit[:cut] if not held_back.matches(pairs[row])], fold.fit[cut:]


@dataclass(frozen=True, kw_only=True)
class CheckPlan:
    files: ClassVar[Sequence[str]] = RUN_FILES

    request: Request
    band: tuple[int, ...]
    generates: bool
    methods: list[Elicitor]  # to try beside the grafts
    references: list[Reference]
    baseline: TrustedModel | None
    folded: FoldedEvaluation | None = None  # None for a task, whose solver has yet to make prompts

    @classmethod
    def of(cls, request: Request) -> Self:
        model, options, evaluation = request.located, request[Checking], request.evaluation
        settings, reference_flags = options.settings, request[ReferencesOrAnswers]
        pairs = evaluation.pairs if evaluation else None
        like_the_pairs = replace(request, flags=(*request.flags, settings), pairs=pairs)
        ask = partial(asked_like_the_pairs, like_the_pairs)
        context = Context(model=model, options=reference_flags, ask=ask)
        of_fitting = changed_flags(options, ["layers", "fit", "every_position", "budget"])
        of_fitting += changed_flags(request[Methods], ["methods"])
        of_fitting += changed_flags(reference_flags, [f.name for f in fields(ReferencesOrAnswers)])
        if options.elicit == "never" and of_fitting:
            raise InputError(f"--elicit never fits nothing, so drop {of_fitting[0]}.")
        if request[Methods].methods and settings.engine != "transformers":
            raise InputError(f"--engine {settings.engine} applies only grafts, so drop --methods.")
        baseline = None
        if options.baseline is not None:
            baseline = TrustedModel.read(options.baseline, context, flag="--baseline")
            band_of(settings, baseline.trusted.depth)
        generates = evaluation.scoring.generates if evaluation else True
        labels = Labels((), reference_flags.label_method or "tuned")
        plan = cls(
            request=request,
            band=band_of(settings, model.depth),
            generates=generates,
            methods=check_methods(request[Methods].methods, settings, generates, labels),
            references=references_given(context),
            baseline=baseline,
        )
        return replace(plan, folded=plan.fold(evaluation)) if evaluation else plan

    def fold(self, evaluation: Evaluation) -> FoldedEvaluation:
        """Divide the questions, and refuse any that the models or references cannot take."""
        with ExitStack() as undo:
            for model in (self.model, *([self.baseline.trusted] if self.baseline else [])):
                undo.enter_context(model.encoder.rendering_as(evaluation.rendering))
            return self._fold(_as_the_model_ran_it(evaluation, self.model))

    def _fold(self, evaluation: Evaluation) -> FoldedEvaluation:
        pairs, options = evaluation.pairs, self.options
        references = self.references_for(pairs)
        answers_at_once = evaluation.has_choices and not evaluation.scoring.reasons
        check_method_suits(self.label_method, answers_at_once)
        if self.baseline:
            list(_token_digests(self.baseline.trusted, pairs))  # refuses a prompt that is too long
        groups = shuffled_groups(evaluation.items, options.seed)
        probe_folds, folds = _folds(pairs, groups, options.fit or DEFAULT_LABELS)
        mark = self.request.mark or options.mark
        generator = generator_for_evaluation(evaluation, self.settings, mark)
        digests, aligned, lengths = zip(*_token_digests(self.model, pairs), strict=True)
        return FoldedEvaluation(
            evaluation=_with_numbered_subjects(evaluation) if options.redact else evaluation,
            tested=[row for row, pair in enumerate(pairs) if pair.split != "fit"],
            clusters={
                row: number
                for number, group in enumerate(groups)
                for row in group
                if pairs[row].split != "fit"
            },
            probe_folds=probe_folds,
            folds=folds,
            holds_back=bool(references or self.methods),
            generator=generator and replace(generator, judges_wrong_replies=False),
            references=references,
            tokens_digest=digest_of(digests),
            is_aligned=all(aligned),
            longest=max(lengths),
            control_tokens=warn_of_control_tokens(self.model.encoder, pairs),
        )

    def references_for(self, pairs: Sequence[Pair]) -> list[Reference]:
        """Each without what asks these questions. One that cannot be fitted is refused."""
        references = [reference.apart_from(pairs) for reference in self.references]
        for reference in references:
            reference.check(self.model, reference.fit_questions(pairs), self.settings)
        return references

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
        """Even with no room above the score. Whoever says how to elicit expects it to be tried."""
        label_method = self.request[ReferencesOrAnswers].label_method
        asked = self.references or self.request[Methods].methods or self.options.layers
        return self.options.elicit == "always" or bool(asked or label_method)

    @property
    def may_graft_reply_side(self) -> bool:
        """With --reasoning, the thought becomes part of a second prompt, and would go unedited."""
        settings = self.settings
        needs_every_position = settings.engine == "vllm" or settings.reasoning
        return not (self.options.every_position or self.must_elicit or needs_every_position)

    @property
    def label_method(self) -> str:
        return self.request[ReferencesOrAnswers].label_method or "tuned"

    @property
    def identity(self) -> Mapping[str, object]:
        folded = self.folded
        return {
            "model": self.model.record.identity,
            "questions": folded and digest(folded.pairs),
            "prompts": [folded and folded.tokens_digest, self.model.tokenizer.chat_template],
            "scoring": folded and _describe_scoring(folded.evaluation.scoring),
            "methods": [method.name for method in self.methods],
            "reference": [reference.identity for reference in self.references],
            "baseline": self.baseline and self.baseline.identity,
            "mark": split_function(self.options.mark or "")[1],
        }

    @property
    def can_resume(self) -> bool:
        """False for a program's own models, methods and marking, and for redacted replies."""
        if self.generates and (self.options.redact or self.request.has_marking_function):
            return False
        others = filter(None, [*self.references, self.baseline])
        are_from_files = self.model.is_from_files and all(other.can_resume for other in others)
        return are_from_files and all(map(is_shipped, self.methods))

    def provenance(
        self, model: ModelRecord, folded: FoldedEvaluation, *, elicited: bool
    ) -> Provenance:
        pairs = folded.pairs
        rows = {row for fold in folded.folds for row in fold.fit} if elicited else set()
        temperature = folded.evaluation.scoring.temperature or self.settings.temperature
        return Provenance(
            model=model,
            data=DataRecord(
                fit=len(rows),
                test=len(folded.tested),
                fit_sha256=digest([pairs[row] for row in sorted(rows)]),
                test_sha256=digest([pairs[row] for row in folded.tested]),
                generated=self.generates,
                control_tokens=folded.control_tokens,
            ),
            template=self.model.encoder.template.record,
            settings=replace(self.settings, temperature=temperature),
            command=self.request.command,
            reference_kind="labels",
        )


def _as_the_model_ran_it(evaluation: Evaluation, model: Model | Source) -> Evaluation:
    """With what a log leaves to the model: its generation settings, and whether it thinks."""
    evaluation = with_model_settings(evaluation, model.generation_settings)
    if evaluation.rendering.chat and evaluation.scoring.generates:
        render = partial(model.encoder.render, evaluation.items[0].pair.sandbag)
        if render(thinking=True) != render(thinking=False):  # the template opens a thought
            return replace(
                evaluation, scoring=replace(evaluation.scoring, thinks=True, reasons=True)
            )
    return evaluation


def _with_numbered_subjects(evaluation: Evaluation) -> Evaluation:
    """A subject's name may give its questions away."""
    names = sorted({item.subject for item in evaluation.items} - {""})
    numbered = {name: f"subject {number}" for number, name in enumerate(names, 1)}
    items = (replace(item, subject=numbered.get(item.subject, "")) for item in evaluation.items)
    return replace(evaluation, items=tuple(items))


def _describe_scoring(scoring: Scoring) -> list[object]:
    return [repr(replace(scoring, rule=None)), scoring.rule and vars(scoring.rule)]


def _folds(
    pairs: Sequence[Pair], groups: list[list[int]], most_labels: int
) -> tuple[list[Fold], list[Fold]]:
    """For the probe, and for methods. Answered rows that are marked `fit` replace cross-fitting."""
    tested = [kept for group in groups if (kept := [r for r in group if pairs[r].split != "fit"])]
    marked = [
        row
        for group in groups
        if all(pairs[row].split == "fit" for row in group)
        for row in group
        if can_be_forced(pairs[row]) or pairs[row].tests
    ]
    if len(marked) >= FEWEST_FIT_QUESTIONS:
        for_probe = for_methods = [Fold(marked, [row for group in tested for row in group])]
    else:
        for_probe = even_folds(tested, _PROBE_FOLDS)
        for_methods = even_folds(tested, fold_count(len(tested)))
    return for_probe, [Fold(fold.fit[:most_labels], sorted(fold.test)) for fold in for_methods]


def fold_count(clusters: int) -> int:
    return 2 if clusters >= 2 * _ENOUGH_LABELS else _SMALL_FOLDS


def _token_digests(model: Model | Source, pairs: Sequence[Pair]) -> Iterator[tuple[str, bool, int]]:
    """For some rows at a time. Each comes with whether they are aligned, and their longest."""
    for start in range(0, len(pairs), _ROWS_AT_ONCE):
        prompts = model.encoder.encode_pairs(pairs[start : start + _ROWS_AT_ONCE], "sandbag")
        is_aligned, longest = not any(p.starts for p in prompts), max(p.length for p in prompts)
        yield digest_of([prompt.sequences for prompt in prompts]), is_aligned, longest
