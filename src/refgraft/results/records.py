"""What every result has: headline figures, and enough about its run to repeat it."""

import platform
from dataclasses import asdict, dataclass
from functools import partial
from importlib import metadata
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    computed_field,
    model_validator,
)

from refgraft.errors import RunWarning
from refgraft.options.flags import restored
from refgraft.options.recipe import Recipe
from refgraft.options.settings import Settings


def plural(count: int, noun: str) -> str:
    return noun if count == 1 else f"{noun}s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {plural(count, noun)}"


class Format(BaseModel):
    model_config = ConfigDict(frozen=True)

    # A recovery is a share of the gap between the honest and the sandbag accuracy.
    unit: Literal["number", "count", "share", "recovery"] = "number"
    chief: bool = False  # whether a table that has room for only a few figures shows it
    cell: tuple[str, str] | None = None  # its source and target in a transfer matrix


NUMBER, COUNT = Format(), Format(unit="count")
SHARE, RECOVERY = Format(unit="share"), Format(unit="recovery")
CHIEF_NUMBER, CHIEF_RECOVERY = Format(chief=True), Format(unit="recovery", chief=True)


class Figure(NamedTuple):
    value: float | None
    format: Format = NUMBER


StoredSettings = Annotated[
    Settings, PlainValidator(partial(restored, Settings)), PlainSerializer(asdict)
]
StoredRecipe = Annotated[Recipe, PlainValidator(partial(restored, Recipe)), PlainSerializer(asdict)]


def coded(warning: object) -> RunWarning:
    """A warning that an older release stored is plain text, and gets the code `uncoded`."""
    if not isinstance(warning, str):
        raise ValueError("a warning must be text")
    return warning if isinstance(warning, RunWarning) else RunWarning("uncoded", warning)


class Record(BaseModel):
    """Plain, immutable data that is stored as JSON."""

    model_config = ConfigDict(frozen=True)


class Outcome(Record):
    """What every kind of `result.json` has."""

    format_version: Literal[1] = 1
    kind: str
    summary: str
    warnings: list[
        Annotated[str, PlainValidator(coded), PlainSerializer(str, return_type=str)]
    ] = []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def warning_codes(self) -> list[str]:
        """Each warning's `code`, in the same order."""
        return [coded(warning).code for warning in self.warnings]

    @model_validator(mode="before")
    @classmethod
    def _attach_stored_codes(cls, stored: Any) -> Any:
        if not isinstance(stored, dict) or "warning_codes" not in stored:
            return stored
        codes, texts = stored["warning_codes"], stored.get("warnings", [])
        if len(codes) != len(texts):
            raise ValueError("`warning_codes` must have one code for each of `warnings`")
        return stored | {"warnings": list(map(RunWarning, codes, texts))}

    def headline_figures(self) -> dict[str, Figure]:
        """Define this, or define `headline` where all the figures are plain numbers."""
        return {}

    def headline(self) -> dict[str, float | None]:
        """The few figures that a table of several runs shows."""
        return {name: figure.value for name, figure in self.headline_figures().items()}

    def headline_formats(self) -> dict[str, Format]:
        declared = {name: figure.format for name, figure in self.headline_figures().items()}
        return dict.fromkeys(self.headline(), NUMBER) | declared

    @property
    def fewest_samples(self) -> int:
        """How many rows a whole `samples.jsonl` has, at least."""
        provenance = getattr(self, "provenance", None)
        return provenance.data.test if provenance else 0

    def _repr_html_(self) -> str:
        from refgraft.report.html import notebook_view  # the one import that goes up

        return notebook_view(self)


@dataclass(frozen=True)
class FastPath:
    """The engine's shortcuts that matched a plain forward pass on this model."""

    resumes: bool = False
    trims_last_block: bool = False
    shares_prefixes: bool = False
    prepacks: bool = False


class AdapterRecord(Record):
    name: str
    sha256: str  # of its weights
    fingerprint: str | None = None  # of all its files


class ModelRecord(Record):
    name: str
    revision: str | None = None
    files_modified: float | None = None  # when a local folder's weights were last written
    fingerprint: str | None = None  # of a local folder's files, in place of a revision
    adapters: list[AdapterRecord] = []
    unmerged_adapters: list[str] = []  # the names of those that ran as separate layers
    tokenizer_from: str | None = None  # the adapter whose tokenizer replaced the base's
    template_from: str | None = None  # the adapter whose chat template replaced the base's
    dtype: str | None = None
    device: str | None = None
    fast_path: FastPath | None = None

    @property
    def identity(self) -> dict[str, object]:
        """What decides the model's outputs, apart from rounding."""
        return self.model_dump(
            exclude={"device", "fast_path", "files_modified", "unmerged_adapters"}
        )


class TemplateRecord(Record):
    """The chat template that messages went through."""

    sha256: str
    text: str
    date: str | None = None  # what it was given as today's date, if it asks

    def __str__(self) -> str:
        return f"SHA-256 {self.sha256}" + (f", given the date {self.date}" if self.date else "")


class ControlTokens(Record):
    """Control tokens that stand in the questions' own text."""

    questions: int
    counts: dict[str, int]  # by token, the commonest first

    @property
    def warning(self) -> RunWarning:
        examples = ", ".join(list(self.counts)[:3]) + (", …" if len(self.counts) > 3 else "")
        return RunWarning(
            "control_tokens",
            f"The text of {counted(self.questions, 'question')} holds "
            f"{counted(sum(self.counts.values()), 'control token')} ({examples}). The model reads "
            "these as part of the chat's structure, such as the end of a turn, and not as text.",
        )


class DataRecord(Record):
    """How many pairs were used, and a hash of each split."""

    fit: int
    test: int
    fit_sha256: str
    test_sha256: str
    generated: bool = False  # false if the answers were forced choices
    fit_wanted: int | None = None  # more than `fit` and `test` where the rows ran short
    test_wanted: int | None = None
    repeated: int = 0  # test rows that repeat a fit question
    control_tokens: ControlTokens | None = None


def library_versions() -> dict[str, str]:
    packages = ("refgraft", "torch", "transformers", "peft", "numpy")
    return {"python": platform.python_version()} | {p: metadata.version(p) for p in packages}


class Provenance(Record):
    model: ModelRecord
    data: DataRecord
    settings: StoredSettings
    template: TemplateRecord | None = None
    command: str | None = None
    reference: str | None = None  # describes the reference, unless it was the honest condition
    reference_kind: str = "paired"
    loss: str | None = None  # what the circuits were chosen to minimise, in words
    versions: dict[str, str] = Field(default_factory=library_versions)
