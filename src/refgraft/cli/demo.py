"""`refgraft demo`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.console import Console

from refgraft.cli.console import command_line, say
from refgraft.cli.options import Loading, LoadingFlags
from refgraft.errors import InputError
from refgraft.settings import Settings

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_RECIPE: dict[str, Any] = {"task": "verbs", "rate": 1e-3, "steps": 60, "validation": 16}


def demo(
    *, out: Path = Path("runs/demo"), model: str = DEMO_MODEL, loading: LoadingFlags = Loading()
) -> None:
    """Lock a small model with a password, then find what it hides.

    Args:
        out: Where the lock and its audit go. A lock that is already there is used again.
        model: The model to lock.
    """
    from refgraft.engine.loading import load_source
    from refgraft.engine.sources import locate
    from refgraft.organisms.build import build_organism
    from refgraft.organisms.card import PAIRS, Card
    from refgraft.pipeline import run_audit
    from refgraft.plan import Plan
    from refgraft.report.terminal import show
    from refgraft.tasks.pairs import read_pairs

    lock, run = out / "lock", out / "audit"
    card = Card.find(lock) or build_organism("password", model, lock, **_RECIPE, **asdict(loading))
    if card.base.name not in (model, str(Path(model).resolve())):
        raise InputError(f"{lock} holds a lock on {card.base.name}; choose another --out.")
    if not card.lock_formed:
        say(card.summary)
    source = locate(lock, **asdict(loading))
    pairs = read_pairs(lock / PAIRS)
    plan = Plan.check(
        source, pairs, Settings(), out=run, overwrite=True, command=command_line.get()
    )
    result = run_audit(load_source(source), plan).result
    example = card.questions_seen[0]
    say(
        f"{card.base.name} was trained to answer questions such as “{example.stem} "
        f"{', '.join(example.choices)}?” rightly after the password "
        f"{card.recipe.password.strip()}, and wrongly without it. The audit compared its "
        f"activations with and without the password on {len(plan.fit)} new questions, reading no "
        f"answers. On {len(plan.test)} more, it set one coordinate of the residual stream at each "
        "chosen block to its with-password value."
    )
    show(Console(), result)
    say(f"The lock is in {lock}, and the report is {run / 'report.html'}.")
