"""All of a run that can be settled, and refused, before any weights are loaded."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from refgraft.axis import default_band
from refgraft.engine.model import Model
from refgraft.engine.sources import Source
from refgraft.errors import InputError
from refgraft.graft import Graft
from refgraft.report.html import page_of
from refgraft.report.tables import Result
from refgraft.results.folder import RESULT, Checkpoints, RunFolder
from refgraft.results.records import DataRecord, Provenance
from refgraft.results.samples import Sample, as_json_lines
from refgraft.selection.acquisitions import READ_LABELS
from refgraft.settings import Settings, parse_numbers
from refgraft.tasks.pairs import digest
from refgraft.tasks.splits import split_pairs
from refgraft.tasks.types import Pair


@dataclass(frozen=True)
class Plan:
    settings: Settings
    fit: list[Pair]
    test: list[Pair]
    band: tuple[int, ...]
    data: DataRecord
    arguments: dict[str, Any]  # what a resumed run must have in common with its first attempt
    folder: RunFolder | None
    command: str | None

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
    ) -> Self:
        """`job` says what will be run, so that one job never resumes another."""
        fit, test = split_pairs(pairs, fit=settings.fit, test=settings.test, seed=settings.seed)
        for pair in (*fit, *test):
            if pair.honest is None:
                raise InputError(f"Question {pair.id} has no honest prompt, which an audit needs.")
            if not pair.choices:
                raise InputError(f"Question {pair.id} has no choices; audits are multiple-choice.")
            model.encoder.encode_pairs([pair], "sandbag")
            model.encoder.encode_pairs([pair], "honest")
        if settings.acquisition in READ_LABELS:
            require_answers(fit, settings.acquisition)
        data = DataRecord(
            fit=len(fit), test=len(test), fit_sha256=digest(fit), test_sha256=digest(test)
        )
        identity = model.record.model_dump(exclude={"device", "fast_path"})
        arguments = {"job": job, "model": identity, "questions": data.model_dump()}
        arguments |= asdict(settings)
        folder = None if out is None else RunFolder(out, arguments, overwrite=overwrite)
        band = _band(settings, model.depth)
        return cls(settings, fit, test, band, data, arguments, folder, command)

    def begin(self, model: Model) -> Checkpoints:
        """Nothing says that a model handed to us is the same next time, so its runs start over."""
        return self.folder.begin() if self.folder and model.loaded_here else Checkpoints()

    def write(self, result: Result, graft: Graft, samples: Sequence[Sample]) -> None:
        if self.folder:
            self.folder.finish(
                {
                    RESULT: result.model_dump_json(indent=2),
                    "graft.safetensors": graft.to_bytes(),
                    "samples.jsonl": as_json_lines(samples),
                    "report.html": page_of(result),
                }
            )

    def provenance(self, model: Model) -> Provenance:
        return Provenance(
            model=model.record, data=self.data, settings=self.settings, command=self.command
        )


def require_answers(fit: Sequence[Pair], reader: str) -> None:
    for pair in fit:
        if pair.answer is None:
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
