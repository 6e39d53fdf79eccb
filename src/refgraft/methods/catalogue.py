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
from refgraft.methods.table import FAMILIES, METHOD_NAMES, METHODS
from refgraft.options.settings import Acquisition, Settings
from refgraft.results.comparison import BASELINE


def elicitors_for(
    methods: Sequence[str | Elicitor],
    settings: Settings,
    generates: bool = False,
    reference: Reference | None = None,
) -> list[Elicitor]:
    """Grafting, which every other method is measured against, and then those named.

    If none is named, all that can run with this reference and this way of answering.
    """
    reference = reference or PairedPrompts()
    shipped = partial(_shipped, settings=settings, reference=reference)

    def lacks_honest(elicitor: Elicitor) -> bool:
        return not reference.needs_honest_prompts and elicitor.needs.honest_pairs

    answerable = [name for name, entry in METHODS.items() if entry.can_generate or not generates]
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
            f"{elicitor.name} is fitted on honest prompts, and this run fits on none. It takes "
            f"{', '.join(usable)}."
        )
    return list(chosen.values())


def check_methods(
    methods: Sequence[str | Elicitor], settings: Settings, generates: bool, reference: Reference
) -> list[Elicitor]:
    """Those that a check tries beside its own graft: only the ones that are named."""
    elicitors = elicitors_for(methods, settings, generates, reference)[1:] if methods else []
    for elicitor in filter(is_shipped, elicitors):
        if why := METHODS[elicitor.name.partition(":")[0]].not_for_checks:
            raise InputError(f"A check cannot count {elicitor.name}: {why}. `compare` runs it.")
    return elicitors


def is_shipped(elicitor: Elicitor) -> bool:
    """A program's own method is always fitted again, since its code may have changed."""
    return type(elicitor).__module__.startswith("refgraft.methods.")


def _names_in(text: str) -> Iterator[str]:
    for name in text.lower().replace(",", " ").split():
        family, _, acquisition = name.partition(":")
        if name in METHODS or (family in FAMILIES and acquisition in get_args(Acquisition)):
            yield name
        elif family in FAMILIES and acquisition == "all":
            yield from (f"{family}:{acquisition}" for acquisition in get_args(Acquisition))
        else:
            raise InputError(f"No method is named {name!r}. Use {METHOD_NAMES}.")


def _shipped(name: str, settings: Settings, reference: Reference) -> Elicitor:
    family, _, acquisition = name.partition(":")
    if acquisition:
        settings = _selecting_by(acquisition, settings)
    factory = resolve_name(f"refgraft.methods.{METHODS[family].factory}")
    elicitor: Elicitor = factory(name, settings) if METHODS[family].selects else factory()
    if not isinstance(elicitor, Grafting):
        return elicitor
    try:
        reference.check_settings(settings)
    except InputError as error:
        raise InputError(f"{name} cannot run. {error}") from error
    return replace(elicitor, reference_needs=needs_of(reference))


def _selecting_by(acquisition: Any, settings: Settings) -> Settings:
    circuits = None if acquisition == "whole-band" else settings.circuits
    return replace(settings, acquisition=acquisition, layers=None, circuits=circuits)
