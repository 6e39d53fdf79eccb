"""Build elicitors from the method names that a user gives."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pkgutil import resolve_name
from typing import Any, get_args

from refgraft.errors import InputError
from refgraft.methods.base import Elicitor
from refgraft.methods.grafting import Grafting, needs_of
from refgraft.methods.references.base import Reference
from refgraft.methods.references.paired import PairedPrompts
from refgraft.methods.table import FAMILIES, METHOD_NAMES, RIVALS
from refgraft.options.settings import Acquisition, Settings
from refgraft.results.comparison import BASELINE


def elicitors_for(
    methods: Sequence[str | Elicitor],
    settings: Settings,
    generated: bool = False,
    reference: Reference | None = None,
) -> list[Elicitor]:
    """Grafting, which every other method is measured against, and then those named.

    If none is named, all that can run with this reference and this way of answering.
    """
    reference = reference or PairedPrompts()
    shipped = partial(_shipped, settings=settings, reference=reference)

    def lacks_honest(elicitor: Elicitor) -> bool:
        return not reference.needs_honest_prompts and elicitor.needs.honest_pairs

    answerable = [name for name, rival in RIVALS.items() if rival.can_generate or not generated]
    usable = [name for name in answerable if not lacks_honest(shipped(name))]
    chosen = {BASELINE: shipped(BASELINE)}
    for method in methods or usable:
        if not isinstance(method, str):
            if chosen.setdefault(method.name, method) is not method:
                raise InputError(f"Two methods are named {method.name}.")
            continue
        for name in _names_in(method):
            if name.partition(":")[0] not in answerable:
                raise InputError(
                    f"{name} is for forced choice. Generated answers take {', '.join(usable)}."
                )
            chosen[name] = shipped(name)
    for elicitor in filter(lacks_honest, chosen.values()):
        raise InputError(
            f"{elicitor.name} is fitted on honest prompts, and this comparison fits on none. It "
            f"takes {', '.join(usable)}."
        )
    return list(chosen.values())


def _names_in(text: str) -> Iterator[str]:
    for name in text.lower().replace(",", " ").split():
        family, _, acquisition = name.partition(":")
        if name in RIVALS or (family in FAMILIES and acquisition in get_args(Acquisition)):
            yield name
        elif family in FAMILIES and acquisition == "all":
            yield from (f"{family}:{acquisition}" for acquisition in get_args(Acquisition))
        else:
            raise InputError(f"No method is named {name!r}. Use {METHOD_NAMES}.")


def _shipped(name: str, settings: Settings, reference: Reference) -> Elicitor:
    family, _, acquisition = name.partition(":")
    if acquisition:
        settings = _selecting_by(acquisition, settings)
    factory = resolve_name(f"refgraft.methods.{RIVALS[family].factory}")
    elicitor: Elicitor = factory(name, settings) if RIVALS[family].selects else factory()
    if isinstance(elicitor, Grafting):
        return replace(elicitor, reference_needs=needs_of(reference))
    return elicitor


def _selecting_by(acquisition: Any, settings: Settings) -> Settings:
    circuits = None if acquisition == "whole-band" else settings.circuits
    return replace(settings, acquisition=acquisition, layers=None, circuits=circuits)
