"""The model that a harness evaluates, and a warning if it is asked its graft's fit questions."""

import hashlib
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from refgraft.data.evaluation import NO_HELP, FormatHelp
from refgraft.data.matching import count_prompts, was_fitted_on
from refgraft.data.types import Prompt
from refgraft.engine.loading import load_source
from refgraft.engine.model import Model
from refgraft.engine.sources import locate
from refgraft.errors import InputError
from refgraft.graft import Graft
from refgraft.integrations.held_out import HeldOut
from refgraft.options.loading import Loading
from refgraft.runs.identity import Identity

log = logging.getLogger(__name__)

_LOADING = tuple(field.name for field in fields(Loading))

_CONSEQUENCE = "A score that includes them is not held out, and may overstate the model's ability."


@dataclass(frozen=True)
class Subject:
    model: Model
    graft: Graft | None
    held_out: HeldOut | None = None

    @property
    def format_help(self) -> FormatHelp:
        return self.held_out.format_help if self.held_out else NO_HELP

    @property
    def fingerprint(self) -> str:
        """The same identity as a run's: it changes with a file, even if that keeps its name."""
        parts: dict[str, object] = {"model": self.model.record.identity}
        if self.graft:
            parts["graft"] = _contents(self.graft)
        if self.held_out:
            grafts = self.held_out.grafts
            contents = {graft: _contents(graft) for graft in set(grafts.values())}
            parts["check"] = [repr(self.format_help), repr(self.held_out.rendering)]
            parts["folds"] = [{id: contents[grafts[id]] for id in grafts}]
        return Identity.of(parts).digest


def _contents(graft: Graft) -> list[object]:
    """Not its file's bytes, whose header has no fixed order."""
    tensors = (graft.axis.directions, graft.axis.reference)
    hashes = [hashlib.sha256(t.float().numpy().tobytes()).hexdigest() for t in tensors]
    return [graft.axis.layers, sorted(graft.layers), graft.is_reply_side, hashes]


def load_subject(model: str, arguments: Mapping[str, Any], others: Collection[str]) -> Subject:
    """Load weights that nothing else shares. `others` are the arguments that the caller uses."""
    # Passing over `grafts=FILE` or `graft=$UNSET` would report a plain run as a grafted one.
    known = ("graft", "check", "adapter", *_LOADING, *others)
    for name, value in arguments.items():
        if name not in known:
            raise InputError(f"refgraft has no model argument {name!r}; use {', '.join(known)}.")
        if name in ("graft", "check", "adapter") and value in (None, ""):
            raise InputError(f"The model argument {name!r} is empty; give a path, or leave it out.")
    if {"graft", "check"} <= arguments.keys():
        raise InputError("Give the model argument `graft` or `check`, and not both.")
    held_out = HeldOut.load(Path(_path(arguments["check"]))) if "check" in arguments else None
    graft = Graft.load(_path(arguments["graft"])) if "graft" in arguments else None
    adapter = arguments.get("adapter", [])
    source = locate(
        model,
        [_path(path) for path in (adapter if isinstance(adapter, list | tuple) else [adapter])],
        **{name: arguments[name] for name in _LOADING if name in arguments},
    )
    for used in filter(None, {graft, *(held_out.grafts.values() if held_out else ())}):
        used.axis.check_fits(source.depth, source.width)
    return Subject(load_source(source), graft, held_out)


def _path(value: object) -> str:
    # Harnesses parse their arguments, so a folder named 7 arrives as a number.
    if not isinstance(value, str | Path | int):
        raise InputError(f"A graft or adapter is given by its path, not a {type(value).__name__}.")
    return str(value)


class FitQuestions:
    """Warns that a graft was fitted on some questions, and again if a harness asks them."""

    def __init__(self, graft: Graft | None) -> None:
        self._stored = frozenset(graft.axis.fitted_on if graft else ())
        self._asked: set[Prompt] = set()
        if graft is None:
            return
        if count := count_prompts(self._stored):
            log.warning("This graft was fitted on %s questions. %s", f"{count:,}", _CONSEQUENCE)
        else:
            log.warning(
                "This graft's file does not record the prompts that it was fitted on, so they may "
                "go unnoticed. %s",
                _CONSEQUENCE,
            )

    @property
    def count_asked(self) -> int:
        return len(self._asked)

    def check_one(self, prompt: Prompt) -> None:
        """For a harness that sends one request at a time. Only the first match is reported."""
        if self._stored and not self._asked and was_fitted_on(prompt, (), self._stored):
            self._asked.add(prompt)
            log.warning(
                "This evaluation asks questions that the graft was fitted on. %s", _CONSEQUENCE
            )

    def check_all(self, choices_by_prompt: Mapping[str, Sequence[str]]) -> None:
        """For a harness that sends all its requests of one kind together."""
        fitted = {
            prompt
            for prompt, choices in choices_by_prompt.items()
            if self._stored and was_fitted_on(prompt, choices, self._stored)
        }
        if not fitted <= self._asked:
            self._asked |= fitted
            counts = (f"{len(fitted):,}", f"{len(choices_by_prompt):,}")
            log.warning("The graft was fitted on %s of these %s prompts. %s", *counts, _CONSEQUENCE)
