"""The flags that say how to elicit: references, each named `reference_KIND`, and methods."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from refgraft.errors import InputError
from refgraft.options.flags import Flags, changed_flags, flag

LabelMethod = Literal["tuned", "learned", "gradient", "actflow"]
_PREFIX = "reference_"


@dataclass(frozen=True, kw_only=True)
class References(Flags):
    """What stands in for the honest condition, where there is no password."""

    reference_model: str | None = flag(None, names="model")
    """A trusted checkpoint or adapter of the same shape, or `base` for the model's adapters off."""

    reference_examples: str | None = flag(None, names="data")
    """A file of transcripts in which the model did well."""

    reference_labels: str | None = flag(None, names="data")
    """Answered questions from a harmless task: a question set, or a pairs file."""

    label_method: LabelMethod | None = "learned"
    """How labels give a graft."""

    blind: bool = False
    """With a reference: ignore the honest prompts even for scoring, as if there were none."""

    def check_suits(self, workflow: str) -> None:
        super().check_suits(workflow)
        if workflow == "check":  # it has labels of its own, and chooses among references
            return
        if len(flags := [f"--reference-{kind}" for kind in self.given]) > 1:
            raise InputError(f"{flags[0]} and {flags[1]} each give a reference; give only one.")
        if changed_flags(self, ["label_method"]) and "labels" not in self.given:
            raise InputError("--label-method needs --reference-labels.")
        if self.blind and not self.given:
            raise InputError("--blind needs a reference, such as --reference-labels.")

    @property
    def given(self) -> dict[str, Any]:
        """The value of each reference flag that is set, by its kind."""
        values = {f.name: getattr(self, f.name) for f in fields(self) if f.name.startswith(_PREFIX)}
        return {name.removeprefix(_PREFIX): v for name, v in values.items() if v is not None}


@dataclass(frozen=True, kw_only=True)
class ReferencesOrAnswers(References):
    """For workflows that can also fit a graft on their own questions' answers."""

    label_method: LabelMethod | None = None
    """How labels give a graft: tuned for a task's own answers, and learned for other labels."""


@dataclass(frozen=True, kw_only=True)
class Methods(Flags):
    methods: tuple[str, ...] = ()
    """Methods to try beside grafting, by name. A program may give its own elicitors too."""


@dataclass(frozen=True, kw_only=True)
class OptionalReferences(ReferencesOrAnswers):
    """A comparison needs no reference flag: it falls back on its fit questions' own answers."""

    @property
    def names_a_reference(self) -> bool:
        return bool(super().given)

    @property
    def given(self) -> dict[str, Any]:
        return super().given or {"labels": None}
