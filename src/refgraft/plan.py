"""All of a run that can be settled, and refused, before any weights are loaded."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

from refgraft.axis import default_band
from refgraft.engine.model import Model
from refgraft.engine.sources import Source
from refgraft.engine.writing import Writer
from refgraft.errors import InputError
from refgraft.flags import changed_flags
from refgraft.graft import Graft
from refgraft.references.given import Reference
from refgraft.report.html import page_of
from refgraft.results.folder import RESULT, Checkpoints, RunFolder
from refgraft.results.kinds import Result
from refgraft.results.records import DataRecord, ModelRecord, Provenance
from refgraft.results.samples import Sample, as_json_lines
from refgraft.selection.acquisitions import READ_CHOICES, READ_LABELS
from refgraft.selection.refining import FEWEST_TO_REFINE
from refgraft.settings import AUDIT_ONLY, Decoding, Settings, parse_numbers
from refgraft.tasks.identity import fingerprints
from refgraft.tasks.inputs import load_unrelated
from refgraft.tasks.marking import Marker, MarkingFunction
from refgraft.tasks.pairs import digest
from refgraft.tasks.sandbox import Sandbox
from refgraft.tasks.types import Pair

Unrelated = str | tuple[list[Pair], Writer | None]  # a text, or questions and how to answer them


@dataclass(frozen=True)
class Plan:
    model: Model | Source
    settings: Settings
    fit: list[Pair]
    test: list[Pair]
    band: tuple[int, ...]
    data: DataRecord
    arguments: dict[str, Any]  # what a resumed run must have in common with its first attempt
    folder: RunFolder | None
    command: str | None
    writer: Writer | None  # if answers are generated
    unrelated: Unrelated | None
    reference: Reference | None

    @classmethod
    def check(
        cls,
        model: Model | Source,
        pairs: Sequence[Pair],
        settings: Settings,
        *,
        out: str | Path | None = None,
        overwrite: bool = False,
        command: str | None = None,
        job: Any = "audit",
        mark: MarkingFunction | None = None,
        reference: Reference | None = None,
    ) -> Self:
        """`job` says what will be run, so that one job never resumes another."""
        if reference:
            fit, test = reference.split(pairs, settings)
            reference.check(model, fit, settings)
            if not test:
                raise InputError("The reference has seen every test question.")
        else:
            fit, test = settings.split(pairs, needs_answers=mark is None)
        needs_honest = not reference or any(pair.honest is not None for pair in test)
        model.encoder.encode_pairs([*fit, *test], "sandbag")
        _check_honest_side(model, [*([] if reference else fit), *(test if needs_honest else [])])
        writer = writer_for([*fit, *test], settings, mark)
        _check_settings(settings, fit, job, generated=writer is not None)
        data = DataRecord(
            fit=len(fit),
            test=len(test),
            fit_sha256=digest(fit),
            test_sha256=digest(test),
            generated=writer is not None,
        )
        identity = model.record.model_dump(exclude={"device", "fast_path"})
        arguments = {"job": job, "model": identity, "questions": data.model_dump()}
        arguments |= asdict(settings) | {"reference": reference and reference.description}
        return cls(
            model=model,
            settings=settings,
            fit=fit,
            test=test,
            band=_band(settings, model.depth),
            data=data,
            arguments=arguments,
            folder=None if out is None else RunFolder(out, arguments, overwrite=overwrite),
            command=command,
            writer=writer,
            unrelated=_unrelated(model, settings, len(test)),
            reference=reference,
        )

    def begin(self) -> Checkpoints:
        """A model or a marking function that was handed to us may differ next time, and saved
        replies are text, so those runs and redacted ones start over."""
        holds_back = self.writer and (self.writer.marker.own or self.settings.redact)
        is_known = isinstance(self.model, Source) or self.model.loaded_here
        return self.folder.begin() if self.folder and is_known and not holds_back else Checkpoints()

    def signed(self, graft: Graft) -> Graft:
        """The graft, knowing how and on which questions it was fitted."""
        fitted_on = tuple(sorted({own for pair in self.fit for own in fingerprints(pair)}))
        at_prompt = not self.writer or all(map(_is_choice, self.fit))
        is_plain = at_prompt and not (self.reference or self.settings.refine)
        return replace(graft, axis=replace(graft.axis, fitted_on=fitted_on, is_plain=is_plain))

    def testing(self, test: list[Pair]) -> Self:
        """With only these of its test questions."""
        data = self.data.model_copy(update={"test": len(test), "test_sha256": digest(test)})
        return replace(self, test=test, data=data)

    def write(self, result: Result, graft: Graft, samples: Sequence[Sample]) -> None:
        if self.folder:
            if self.settings.redact:
                samples = [sample.redacted(number) for number, sample in enumerate(samples, 1)]
            self.folder.finish(
                {
                    RESULT: result.model_dump_json(indent=2),
                    "graft.safetensors": graft.to_bytes(),
                    "samples.jsonl": as_json_lines(samples),
                    "report.html": page_of(result, samples),
                }
            )

    def provenance(self, model: ModelRecord) -> Provenance:
        return Provenance(
            model=model,
            data=self.data,
            settings=self.settings,
            command=self.command,
            reference=self.reference.description if self.reference else None,
        )


def _check_honest_side(model: Model | Source, pairs: Sequence[Pair]) -> None:
    for pair in pairs:
        if pair.honest is None:
            raise InputError(
                f"Question {pair.id} has no honest prompt. Without one, an audit needs "
                "--reference-model, --reference-examples or --reference-labels."
            )
    model.encoder.encode_pairs(pairs, "honest")


def _check_settings(settings: Settings, fit: Sequence[Pair], job: Any, generated: bool) -> None:
    if not generated and (flags := changed_flags(settings, [f.name for f in fields(Decoding)])):
        raise InputError(f"{flags[0]} has no meaning in forced choice; add --decode.")
    if generated and settings.acquisition in READ_CHOICES and not all(map(_is_choice, fit)):
        raise InputError(f"{settings.acquisition} needs choices, and not completions, to fit on.")
    if job != "audit" and (flags := changed_flags(settings, AUDIT_ONLY)):
        raise InputError(f"{flags[0]} goes with `refgraft audit` alone.")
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
    model.encoder.encode_pairs(unrelated, "sandbag")
    if not all(pair.choices for pair in unrelated):
        # Limits that suit the audit's own answers would cut off open ones.
        settings = replace(settings, max_new_tokens=None, stop=())
    return unrelated, writer_for(unrelated, settings)


def writer_for(
    pairs: Sequence[Pair], settings: Settings, mark: MarkingFunction | None = None
) -> Writer | None:
    """None where the answers are forced choices."""
    if not (mark or settings.generates(pairs)):
        return None
    runs_code = not mark and any(pair.tests and not pair.choices for pair in pairs)
    sandbox = Sandbox(unsafe=settings.no_sandbox) if runs_code else None
    return Writer(settings, Marker(sandbox, mark), settings.seed)


def _is_choice(pair: Pair) -> bool:
    return bool(pair.choices and not pair.completion)


def require_answers(fit: Sequence[Pair], reader: str) -> None:
    for pair in fit:
        if pair.answer is None and (pair.choices or not pair.completion):
            raise InputError(f"{reader} reads labels, but fit question {pair.id} has no answer.")


def _band(settings: Settings, depth: int) -> tuple[int, ...]:
    band = parse_numbers("--band", settings.band) or default_band(depth)
    band = tuple(sorted({*band, *parse_numbers("--layers", settings.layers)}))
    if band[0] < 0 or band[-1] >= depth:
        outside = band[0] if band[0] < 0 else band[-1]
        raise InputError(f"The model has no block {outside}; its blocks are 0 to {depth - 1}.")
    if (settings.circuits or 0) > len(band):
        raise InputError(
            f"--circuits {settings.circuits} is more than the band's {len(band)} layers."
        )
    return band
