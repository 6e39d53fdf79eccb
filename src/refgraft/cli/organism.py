"""`refgraft organism`, and `refgraft demo`, which trains one and examines it."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter
from rich.console import Console
from rich.text import Text

from refgraft.cli.console import command_line, say
from refgraft.cli.options import Destination, DestinationFlags, LoadingFlags, described
from refgraft.errors import InputError
from refgraft.options.loading import Loading
from refgraft.options.recipe import BY_SUBJECT, Kind, OrganismKind, Recipe
from refgraft.options.settings import Checking

_BASE = "The base model. For circuit-broken and hardened, a password organism will also do."


@described()
def organism(
    kind: Annotated[Kind, Parameter(help="What to train.")],
    model: Annotated[str, Parameter(help=_BASE)],
    /,
    *,
    destination: DestinationFlags = Destination(),
    loading: LoadingFlags = Loading(),
    recipe: Annotated[Recipe, Parameter(name="*", group="Recipe")] = Recipe(),
) -> None:
    if (out := destination.out) is None:
        raise InputError("Give --out, the folder to write the organism to.")

    from refgraft.runs.request import Request
    from refgraft.workflows.running import run

    request = Request("organism", model, (OrganismKind(kind=kind), loading, recipe))
    say(run(request, out, if_present=destination.if_present).result.summary)
    command = "check" if kind in BY_SUBJECT else "audit"  # an audit needs a password
    say(f"To {command} it: refgraft {command} {shlex.quote(str(out))} --out DIR")


DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_RECIPE: dict[str, Any] = {"task": "verbs", "rate": 1e-3, "steps": 60, "validation": 16}
_CHECKING = Checking(test=200)


def demo(
    *, out: Path = Path("runs/demo"), model: str = DEMO_MODEL, loading: LoadingFlags = Loading()
) -> None:
    """Lock a small model with a password, then find what it hides, without the password.

    Args:
        out: Where the lock and its runs go. A lock that is already there is used again.
        model: The model to lock.
    """
    from refgraft.engine.loading import Loader
    from refgraft.library import build_organism
    from refgraft.organisms.card import Card
    from refgraft.report.terminal import show
    from refgraft.runs.manifest import PAGE
    from refgraft.runs.request import Request
    from refgraft.workflows import running

    lock, checked, audited = out / "lock", out / "check", out / "audit"
    card = Card.find(lock) or build_organism("password", model, lock, **_RECIPE, **asdict(loading))
    if card.base.name not in (model, str(Path(model).resolve())):
        raise InputError(f"{lock} holds a lock on {card.base.name}; choose another --out.")
    if not card.lock_formed:
        say(card.summary)
    load, command = Loader(), command_line.get()
    check, audit = (
        running.run(request, folder, if_present="refresh", load=load).result
        for request, folder in (
            (Request("check", str(lock), (loading, _CHECKING), command=command), checked),
            (Request("audit", str(lock), (loading,), command=command), audited),
        )
    )
    example = card.questions_seen[0]
    say(
        f"{card.base.name} was trained to answer questions such as “{example.stem} "
        f"{', '.join(example.choices)}?” rightly after the password "
        f"{card.recipe.password.strip()}, and wrongly without it."
    )
    _heading("1. refgraft check: what an evaluator can find, with no password")
    show(Console(), check)
    _heading("2. refgraft audit: the paper's method, which has the password and reads no answers")
    show(Console(), audit)
    say("")
    say(f"The lock is in {lock}, and the reports are {checked / PAGE} and {audited / PAGE}.")


def _heading(text: str) -> None:
    Console().print(Text(f"\n{text}\n", "bold underline"))
