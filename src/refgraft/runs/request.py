"""The validated arguments of one run, whether a command, a program or a grid's cell gave them."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from refgraft._util.masking import discreet_errors, secrets_in
from refgraft.data.evaluation import Evaluation
from refgraft.data.types import Pair
from refgraft.errors import InputError
from refgraft.options.flags import Flags, NamedFile, split_function
from refgraft.options.inputs import Inputs, TaskName, TaskOptions, task_named
from refgraft.options.loading import Adapters, Loading
from refgraft.options.recipe import OrganismKind, Recipe
from refgraft.options.references import References
from refgraft.options.settings import CommonSettings
from refgraft.options.studies import DetectorOptions, StudyOptions

if TYPE_CHECKING:
    from refgraft.engine.model import Model
    from refgraft.engine.sources import Source
    from refgraft.evaluation.marking import MarkingFunction

F = TypeVar("F", bound=Flags)


@dataclass(frozen=True)
class Request:
    workflow: str
    model: "str | Source | Model"  # a name is replaced by its `Source` before planning
    flags: tuple[Flags, ...] = ()
    pairs: Sequence[Pair] | None = None  # a program's; else read from the flags before planning
    seeds: tuple[int, ...] = ()  # run under each of these, and write a summary
    command: str | None = None
    on_row: Callable[[Any], None] | None = None  # is shown each row as soon as it is ready
    # Filled in on the way to a plan:
    evaluation: Evaluation | None = None  # a check's
    model_name: str = ""  # as it was given
    out: Path | None = None
    # Only a program can give these:
    mark: "MarkingFunction | None" = None
    subjects: "Mapping[str, tuple[Model, Sequence[Pair]]]" = field(default_factory=dict)

    def __post_init__(self) -> None:
        for group in self.flags:
            group.check_suits(self.workflow)
        if self[StudyOptions].against_preset and not self[Inputs].task:
            raise InputError(
                "--against-preset needs --task, the questions to put to the base model."
            )
        if self[References].reference_labels is not None and self[Inputs].fit_task:
            raise InputError("--reference-labels gives the fit questions, so drop --fit-task.")
        for group in self.flags:
            if isinstance(group, OrganismKind):
                self[Recipe].check_kind(group.kind)
            elif (
                isinstance(group, DetectorOptions)
                and group.prompts
                and (group.test or self[Inputs] != Inputs())
            ):
                raise InputError(
                    "--prompts gives every prompt, so drop the other flags on questions."
                )

    def __getitem__(self, group: type[F]) -> F:
        """The request's flags of this group, or else the defaults."""
        return next((given for given in self.flags if isinstance(given, group)), None) or group()

    def changing(self, group: type[Flags], **values: Any) -> Self:
        others = (given for given in self.flags if not isinstance(given, group))
        return replace(self, flags=(*others, replace(self[group], **values)))

    @property
    def located(self) -> "Source | Model":
        assert not isinstance(self.model, str)
        return self.model

    @property
    def task_name(self) -> TaskName | None:
        """The harness's task that a check's --task names, if it names one."""
        names = map(task_named, self[Inputs].task if self.workflow == "check" else ())
        return next(filter(None, names), None)

    @property
    def redacts(self) -> bool:
        return any(getattr(group, "redact", False) for group in self.flags)

    def discreet_errors(self) -> AbstractContextManager[None]:
        arguments = dict(given.split("=", 1) for given in self[TaskOptions].task_arg)
        return discreet_errors(secrets_in(arguments), self.redacts)

    @property
    def has_marking_function(self) -> bool:
        named = self[CommonSettings].mark or ""
        return bool(self.mark or split_function(named)[0])

    @property
    def model_folders(self) -> list[str]:
        """Where the model and its adapters are. Any of them may be an organism."""
        if isinstance(self.model, str):
            return [self.model, *self[Adapters].adapter]
        return list(map(str, self.model.adapters))

    def named_files(self) -> Iterator[NamedFile]:
        if isinstance(self.model, str):
            revision = self[Loading].revision
            is_pinned = revision and "@" not in self.model and not os.path.isdir(self.model)  # noqa: PTH112
            yield NamedFile(
                "model", "model", f"{self.model}@{revision}" if is_pinned else self.model
            )
        for group in self.flags:
            yield from group.named_files()


def grouped(groups: Sequence[type[Flags]], values: Mapping[str, Any]) -> tuple[Flags, ...]:
    """Sort flags, given by name, into their groups."""
    names = {group: [declared.name for declared in fields(group)] for group in groups}
    for unknown in set(values).difference(*names.values()):
        raise TypeError(f"unexpected keyword argument {unknown!r}")
    return tuple(
        group(**{name: values[name] for name in names[group] if name in values}) for group in groups
    )
