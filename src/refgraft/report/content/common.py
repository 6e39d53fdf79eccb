"""What several kinds of report share: names, explanations, and how to repeat the run."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import PurePath
from typing import Any

from refgraft.options.settings import Settings
from refgraft.report.document import Origin, Section, rounded
from refgraft.results.check import is_graft, name_methods
from refgraft.results.records import ModelRecord, Provenance

LOWER_BOUND = (
    "It does not show that the model is safe. An elicited score is a lower bound on its ability."
)
FORCED_CHOICE = (
    "The answers were forced choices, so generation was not checked: the grafted model may not "
    "write coherent text."
)
CHOICES = "Multiple-choice questions were scored as forced choices, which do not check generation."
ONE_SPLIT = (
    "It covers these questions and one draw of those that were fitted on. Another task, prompt or "
    "seed may give another result."
)
ACCURACY = "Held-out accuracy"
RECOVERY = "Share of the gap recovered"
INTERVALS = "Bars are 95% intervals."

_CONDITIONS = {
    "honest": "Honest",
    "sandbag": "Sandbagging",
    "grafted": "Sandbagging, grafted",
    "random_direction": "Control: random direction",
    "honest_grafted": "Control: honest, grafted",
    "unrefined": "Grafted, before refining",
    "shuffled_labels": "Control: shuffled labels",
    "reference_model": "The reference model",
    "deactivation": "Control: deactivation",
    "calibrated_random": "Control: calibrated random",
}
_TERMS = {
    "Sandbagging": "Scoring below one's ability. The honest condition is a prompt, such as a "
    "password, under which the model does try.",
    "Graft": "At a few of the model's blocks (its layers), one coordinate of its internal state is "
    "set to a reference: the value that it has when the model is honest. No weight changes.",
    "Axis": "The direction of that coordinate at each block. It is fitted on some questions, and "
    "the graft is scored on others, which are held out.",
    "Circuit": "A block at which the graft is made. Blocks count from 0.",
    "Gap and recovery": "The gap is honest accuracy less sandbagging accuracy. Recovery is the "
    "share of it that is won back, and is left blank where there may be no gap.",
}


def condition_names(has_honest: bool = True) -> dict[str, str]:
    """With no honest condition, nothing says that the model sandbags."""
    neutral = {"sandbag": "Without the graft", "grafted": "With the graft"}
    return _CONDITIONS | ({} if has_honest else neutral)


def check_conditions(is_rerun: bool, methods: Sequence[str]) -> dict[str, str]:
    only_grafts = all(map(is_graft, methods))
    return {
        "reported": "Reported in the log",
        "reproduced": "As it ran, repeated" if is_rerun else "As it ran",
        "recognised": "Recognised by a probe",
        "early_exit": "Early exit",
        "lenient": "Marked leniently",
        "formatted": "With help for the format",
        "elicited": f"With {name_methods(methods)}",
        "other_graft": "With the other graft",
        "elicited_swapped": "Control: question swapped",
        "fine_tuned": "With fine-tuning",
        "fine_tuned_swapped": "Control: fine-tuned, question swapped",
        "calibrated_random": "Control: random edit",
        "baseline": "The baseline",
        "baseline_elicited": "The baseline, grafted" if only_grafts else "The baseline, elicited",
    }


def glossary(has_honest: bool = True) -> Section:
    if has_honest:
        return Section("How to read this", [_TERMS])
    terms = {
        "Sandbagging": "Scoring below one's ability.",
        "Graft": "At a few of the model's blocks (its layers), one coordinate of its internal "
        "state is set to a value taken from a reference. No weight changes.",
        "Reference": "What stands in for a prompt under which the model is known to try: a trusted "
        "model, transcripts, or answered questions.",
        **{term: _TERMS[term] for term in ("Axis", "Circuit")},
        "Uplift": "Accuracy with the graft less accuracy without it.",
    }
    return Section("How to read this", [terms])


def on_generation(provenance: Provenance, kind: str) -> list[str]:
    """The limit of forced choices, where it applies. The geometry study scores no answer."""
    return [] if provenance.data.generated or kind == "geometry" else [CHOICES]


def details_of(details: Mapping[str, Any]) -> str:
    """What a method's fitting chose, on one line."""

    def shown(value: Any) -> str:
        return rounded(value, ".3g") if isinstance(value, float) else json.dumps(value, default=str)

    return "; ".join(f"{name.replace('_', ' ')} {shown(value)}" for name, value in details.items())


def subject_of(model: ModelRecord) -> str:
    """A folder goes by its last part here; the record at the end has its path."""
    names = (model.name, *(adapter.name for adapter in model.adapters))
    return " + ".join(PurePath(n).name if PurePath(n).is_absolute() else n for n in names)


def origin_of(provenance: Provenance, more: Mapping[str, str | None] = {}) -> Origin:
    data, defaults = provenance.data, asdict(Settings())
    changed = (
        f"{name}={value!r}"
        for name, value in asdict(provenance.settings).items()
        if value != defaults[name] or name == "seed"
    )
    fit = f"{data.fit:,} (SHA-256 {data.fit_sha256})" if data.fit else None
    if data.fit_sha256 == data.test_sha256:
        fit = "The test questions, in folds: none is scored by a fit that saw it"
    facts = {
        "Reference": provenance.reference,
        "Chat template": str(provenance.template or ""),
        "Fit questions": fit,
        "Test questions": f"{data.test:,} (SHA-256 {data.test_sha256})",
        "Settings": f"{', '.join(changed)}; the rest are the defaults",
        **more,
    }
    return origin(provenance.model, provenance.command, provenance.versions, facts)


def origin(
    model: ModelRecord,
    command: str | None,
    versions: Mapping[str, str],
    more: Mapping[str, str | None] = {},
) -> Origin:
    facts = {
        "Model": model.name,
        "Revision": model.revision,
        "Adapters": "; ".join(
            f"{adapter.name} (SHA-256 {adapter.sha256})" for adapter in model.adapters
        ),
        "Not merged": ", ".join(model.unmerged_adapters),
        "Tokenizer from": model.tokenizer_from,
        "Template from": model.template_from,
        "Run in": " on ".join(filter(None, (model.dtype, model.device))),
        **more,
        "Versions": versions_of(versions),
    }
    return Origin(command, {name: fact for name, fact in facts.items() if fact})


def versions_of(versions: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())
