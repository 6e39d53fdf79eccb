"""The groups of flags, as the commands show them."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar, get_args

from cyclopts import Group, Parameter

from refgraft.errors import InputError
from refgraft.options.inputs import Inputs
from refgraft.options.loading import Adapters, Loading
from refgraft.options.references import References
from refgraft.options.settings import CheckVerdict, Settings
from refgraft.workflows.table import WORKFLOWS

if TYPE_CHECKING:
    from refgraft.runs.store import IfPresent

T = TypeVar("T")
C = TypeVar("C", bound=Callable[..., Any])


@dataclass(frozen=True, kw_only=True)
class Destination:
    out: Path | None = None
    """The folder to write."""

    overwrite: bool = False
    """Start over, and replace a run that is already there once the new one is whole."""

    @property
    def if_present(self) -> "IfPresent":
        return "overwrite" if self.overwrite else "refuse"


@dataclass(frozen=True, kw_only=True)
class OneRun(Destination):
    dry_run: bool = False
    """Print the prompts as JSON Lines and check the other flags, but load no weights."""


@dataclass(frozen=True, kw_only=True)
class Run(OneRun):
    seeds: Annotated[tuple[str, ...], Parameter(consume_multiple=True)] = ()
    """Run under several seeds: how many, as in 3, or which, as in 0,4-6."""


_QUESTIONS, _RUN, _MODEL, _METHOD, _REFERENCE = map(
    Group.create_ordered, ("Questions", "Run", "Model", "Method", "Without a password")
)

ModelName = Annotated[
    str, Parameter(help="A hub name, a folder, an adapter that names its base, or an organism.")
]
DestinationFlags = Annotated[Destination, Parameter(name="*", group=_RUN)]
RunFlags = Annotated[Run, Parameter(name="*", group=_RUN)]
AdapterFlags = Annotated[Adapters, Parameter(name="*", group=_MODEL)]
LoadingFlags = Annotated[Loading, Parameter(name="*", group=_MODEL)]
InputFlags = Annotated[Inputs, Parameter(name="*", group=_QUESTIONS)]
SettingFlags = Annotated[Settings, Parameter(name="*", group=_METHOD)]
ReferenceFlags = Annotated[References, Parameter(name="*", group=_REFERENCE)]


HIDDEN = Parameter(show=False)


def arranged(**parameters: Parameter) -> Callable[[type[T]], type[T]]:
    """Make an empty subclass of a group of flags show some of them differently in one command."""

    def arrange(subclass: type[T]) -> type[T]:
        inherited = {declared.name: declared for declared in fields(subclass)}  # type: ignore[arg-type]
        for name, parameter in parameters.items():
            declared = inherited[name]
            subclass.__annotations__[name] = Annotated[declared.type, parameter]
            setattr(subclass, name, field(default=declared.default, metadata=declared.metadata))
        return dataclass(frozen=True, kw_only=True)(subclass)

    return arrange


def methods_flag(help: str) -> Parameter:
    return Parameter(consume_multiple=True, alias="--method", help=help)


def refuse_gated_dry_run(dry_run: bool, fail_on: Collection[str]) -> None:
    if dry_run and fail_on:
        raise InputError("--dry-run gives no verdict, so drop --fail-on.")


def status_for(verdicts: Iterable[str | None], fail_on: Collection[str]) -> int:
    """The exit status that --fail-on asks for. A gate that could not have fired is refused."""
    given = set(filter(None, verdicts))
    if given & set(fail_on):
        return 3
    # Both kinds of run can be inconclusive. Otherwise an audit's verdicts are not a check's.
    named, possible = (
        {verdict in get_args(CheckVerdict) for verdict in group if verdict != "inconclusive"}
        for group in (fail_on, given)
    )
    if named and possible and named.isdisjoint(possible):
        raise InputError(
            f"This run cannot give {' or '.join(v for v in fail_on if v != 'inconclusive')}, so "
            f"--fail-on would never fire. It gave {', '.join(sorted(given))}."
        )
    return 0


def described(more: str = "") -> Callable[[C], C]:
    """Give a command the help text of the workflow that has its name, and then `more`."""

    def describe(command: C) -> C:
        workflow = WORKFLOWS.get(command.__name__)
        command.__doc__ = f"{workflow.about if workflow else command.__doc__}\n\n{more}"
        return command

    return describe
