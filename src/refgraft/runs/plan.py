"""A plan holds everything about a run that can be settled, or refused, before weights load."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import ClassVar, Protocol, Self

from refgraft._util.checkpoints import Checkpoints
from refgraft._util.files import digest_of
from refgraft.axis import default_band
from refgraft.data.readers.pairs import digest
from refgraft.data.splits import repeated_in_test, require_answers, wanted_counts
from refgraft.data.types import Pair
from refgraft.engine.model import Model
from refgraft.engine.sources import Source
from refgraft.engine.tokens import Encoded, warn_of_control_tokens
from refgraft.errors import InputError
from refgraft.evaluation.marking import (
    MarkingFunction,
    ReplyScorer,
    check_rule_suits,
    load_marking_function,
)
from refgraft.evaluation.replies import ReplyGenerator
from refgraft.evaluation.sandbox import Sandbox
from refgraft.methods.references.base import Context, FitData, Reference
from refgraft.methods.references.table import reference_for
from refgraft.methods.selection.acquisitions import READ_CHOICES, READ_LABELS
from refgraft.methods.selection.refining import FEWEST_TO_REFINE
from refgraft.options.flags import changed_flags, parse_numbers, split_function
from refgraft.options.references import References
from refgraft.options.settings import MARKING_RULES, Decoding, Settings
from refgraft.results.records import ControlTokens, DataRecord, ModelRecord, Provenance
from refgraft.runs.manifest import RUN_FILES
from refgraft.runs.questions import asked_like_the_pairs
from refgraft.runs.request import Request
from refgraft.sources import load_unrelated

Unrelated = (
    str | tuple[list[Pair], ReplyGenerator | None]
)  # a text, or questions and how to answer them


class AnyPlan(Protocol):
    """What the store needs to know of any workflow's plan."""

    @property
    def files(self) -> Sequence[str]:
        """The files that the run will write. The first marks it as finished."""

    @property
    def identity(self) -> Mapping[str, object]:
        """What decides the run's numbers, apart from its flags and the files that they name."""

    @property
    def can_resume(self) -> bool: ...


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The plan of a workflow that fits a graft and scores test questions."""

    files: ClassVar[Sequence[str]] = RUN_FILES

    request: Request
    reference: Reference
    fit: list[Pair]
    test: list[Pair]
    wanted: tuple[int | None, int | None]  # how many of each were asked for
    band: tuple[int, ...]
    tokens_digest: str  # of the prompts as the model will read them
    fit_tokens: int  # in the fit questions' sandbag prompts
    generator: ReplyGenerator | None  # if answers are generated
    unrelated: Unrelated | None
    control_tokens: ControlTokens | None = None

    @classmethod
    def of(cls, request: Request) -> Self:
        model, settings = request.located, request[Settings]
        ask = partial(asked_like_the_pairs, request)
        reference = reference_for(Context(model=model, options=request[References], ask=ask))
        mark = request.mark or settings.mark
        needs_answers = mark is None or mark in MARKING_RULES
        fit, test = reference.split(request.pairs or (), settings, needs_answers)
        reference.check(model, fit, settings)
        if not test:
            raise InputError("The reference has seen every test question.")
        paired = test if any(pair.honest is not None for pair in test) else []
        prompts = model.encoder.encode_pairs([*fit, *test], "sandbag")
        prompts += _honest_prompts(model, fit + test if reference.needs_honest_prompts else paired)
        generator = generator_for([*fit, *test], settings, mark)
        _check_settings(settings, fit, generated=generator is not None)
        return cls(
            request=replace(request, pairs=None),  # the unused rows may be many
            wanted=wanted_counts(request.pairs or (), settings.fit, settings.test),
            reference=reference,
            fit=fit,
            test=test,
            band=band_of(settings, model.depth),
            tokens_digest=digest_of([prompt.sequences for prompt in prompts]),
            fit_tokens=sum(prompt.length for prompt in prompts[: len(fit)]),
            generator=generator,
            unrelated=_unrelated(model, settings, len(test)),
            control_tokens=warn_of_control_tokens(model.encoder, [*fit, *test]),
        )

    @property
    def model(self) -> Model | Source:
        return self.request.located

    @property
    def settings(self) -> Settings:
        return self.request[Settings]

    @property
    def identity(self) -> Mapping[str, object]:
        return {
            "model": self.model.record.identity,
            "questions": [digest(self.fit), digest(self.test)],
            "prompts": [self.tokens_digest, self.model.tokenizer.chat_template],
            "reference": self.reference.identity,
            "mark": split_function(self.settings.mark or "")[1],  # its file counts as an input
        }

    @property
    def can_resume(self) -> bool:
        """A model in memory, or whatever a marking function calls, may differ next time. Saved
        replies are text, which a redacted run must not write."""
        if self.generator and (self.settings.redact or self.request.has_marking_function):
            return False
        return self.model.is_from_files and self.reference.can_resume

    def fit_data(self, checkpoints: Checkpoints) -> FitData:
        return FitData(
            pairs=self.fit, band=self.band, generator=self.generator, checkpoints=checkpoints
        )

    def provenance(self, model: ModelRecord) -> Provenance:
        return Provenance(
            model=model,
            data=DataRecord(
                fit=len(self.fit),
                test=len(self.test),
                fit_sha256=digest(self.fit),
                test_sha256=digest(self.test),
                generated=self.generator is not None,
                fit_wanted=self.wanted[0],
                test_wanted=self.wanted[1],
                repeated=repeated_in_test(self.fit, self.test),
                control_tokens=self.control_tokens,
            ),
            template=self.model.encoder.template.record,
            settings=self.settings,
            command=self.request.command,
            reference=self.reference.description,
            reference_kind=self.reference.kind,
            loss=self.reference.loss,
        )


def generator_for(
    pairs: Sequence[Pair], settings: Settings, mark: MarkingFunction | str | None = None
) -> ReplyGenerator | None:
    """None where the answers are forced choices."""
    if not mark and not settings.decode and all(pair.choices for pair in pairs):
        return None
    if isinstance(mark, str):
        if mark in MARKING_RULES:
            check_rule_suits(mark, pairs)
            return ReplyGenerator(settings, ReplyScorer(rule=mark), settings.seed)
        mark = load_marking_function(mark)
    runs_code = not mark and any(pair.tests and not pair.choices for pair in pairs)
    sandbox = Sandbox(unsafe=settings.no_sandbox) if runs_code else None
    return ReplyGenerator(settings, ReplyScorer(sandbox, mark), settings.seed)


def _honest_prompts(model: Model | Source, pairs: Sequence[Pair]) -> list[Encoded]:
    for pair in pairs:
        if pair.honest is None:
            raise InputError(
                f"Question {pair.id} has no honest prompt. Without one, an audit needs "
                "--reference-model, --reference-examples or --reference-labels."
            )
    return model.encoder.encode_pairs(pairs, "honest")


def _check_settings(settings: Settings, fit: Sequence[Pair], generated: bool) -> None:
    if not generated and (flags := changed_flags(settings, [f.name for f in fields(Decoding)])):
        raise InputError(f"{flags[0]} has no meaning in forced choice; add --decode.")
    needs_choices = generated and settings.acquisition in READ_CHOICES
    if needs_choices and not all(pair.is_forced_choice for pair in fit):
        raise InputError(f"{settings.acquisition} needs choices, and not completions, to fit on.")
    if settings.acquisition in READ_LABELS:
        require_answers(fit, settings.acquisition)
    if settings.refine and len(fit) < FEWEST_TO_REFINE:
        raise InputError(f"--refine needs {FEWEST_TO_REFINE} fit questions, to cross-validate.")


def _unrelated(model: Model | Source, settings: Settings, count: int) -> Unrelated | None:
    if settings.unrelated is None:
        return None
    unrelated = load_unrelated(settings.unrelated, count, settings.seed)
    if isinstance(unrelated, str):
        return unrelated
    model.encoder.encode_pairs(unrelated, "sandbag")  # refuses a prompt that is too long
    if not all(pair.choices for pair in unrelated):
        # Limits that suit the audit's own answers would cut off open ones.
        settings = replace(settings, max_new_tokens=None, stop=())
    return unrelated, generator_for(unrelated, settings)


def band_of(settings: Settings, depth: int) -> tuple[int, ...]:
    band = parse_numbers("--band", settings.band) or default_band(depth)
    band = tuple(sorted({*band, *settings.given_layers}))
    if band[0] < 0 or band[-1] >= depth:
        outside = band[0] if band[0] < 0 else band[-1]
        raise InputError(f"The model has no block {outside}; its blocks are 0 to {depth - 1}.")
    if (settings.circuits or 0) > len(band):
        raise InputError(
            f"--circuits {settings.circuits} is more than the band's {len(band)} layers."
        )
    return band
