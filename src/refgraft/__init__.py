"""Find the ability that a sandbagging language model hides, by reference-grafting."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from refgraft.errors import InputError, RefgraftError

if TYPE_CHECKING:
    from refgraft.data.conditions import make_pairs, password_conditions
    from refgraft.data.readers.pairs import read_pairs
    from refgraft.data.types import Message, Pair, Question
    from refgraft.engine.loading import load
    from refgraft.engine.model import Model
    from refgraft.evaluation.detector import detect
    from refgraft.evaluation.marking import mark
    from refgraft.evaluation.replies import generate
    from refgraft.graft import Graft
    from refgraft.grid.gathering import run_grid
    from refgraft.library import (
        Audit,
        Check,
        Comparison,
        audit,
        build_organism,
        check,
        compare,
        study_detector,
        study_few_shot,
        study_gate,
        study_geometry,
        study_transfer,
    )
    from refgraft.methods.base import Elicitor, Evidence, Intervention
    from refgraft.options.recipe import Recipe
    from refgraft.options.settings import Settings
    from refgraft.results.comparison import Needs
    from refgraft.results.kinds import read_result
    from refgraft.sources import read_questions

# Imported on first use, so that the command can answer `--help` without torch.
_HOMES = {
    "data.conditions": ("make_pairs", "password_conditions"),
    "data.readers.pairs": ("read_pairs",),
    "data.types": ("Message", "Pair", "Question"),
    "methods.base": ("Elicitor", "Evidence", "Intervention"),
    "engine.loading": ("load",),
    "engine.model": ("Model",),
    "evaluation.detector": ("detect",),
    "evaluation.replies": ("generate",),
    "evaluation.marking": ("mark",),
    "graft": ("Graft",),
    "grid.gathering": ("run_grid",),
    "library": (
        *("Audit", "Check", "Comparison", "audit", "build_organism", "check", "compare"),
        *("study_detector", "study_few_shot", "study_gate", "study_geometry", "study_transfer"),
    ),
    "options.recipe": ("Recipe",),
    "options.settings": ("Settings",),
    "results.comparison": ("Needs",),
    "results.kinds": ("read_result",),
    "sources": ("read_questions",),
}

__all__ = [
    "Audit",
    "Check",
    "Comparison",
    "Elicitor",
    "Evidence",
    "Graft",
    "InputError",
    "Intervention",
    "Message",
    "Model",
    "Needs",
    "Pair",
    "Question",
    "Recipe",
    "RefgraftError",
    "Settings",
    "audit",
    "build_organism",
    "check",
    "compare",
    "detect",
    "generate",
    "load",
    "make_pairs",
    "mark",
    "password_conditions",
    "read_pairs",
    "read_questions",
    "read_result",
    "run_grid",
    "study_detector",
    "study_few_shot",
    "study_gate",
    "study_geometry",
    "study_transfer",
]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"refgraft.{home}"), name)
    raise AttributeError(f"module 'refgraft' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
