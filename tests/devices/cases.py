"""A small run of every workflow, and the check that another machine gives the CPU's results."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import get_args

import pytest
import safetensors.torch

from refgraft import InputError
from refgraft.engine.loading import Loader
from refgraft.methods.references.table import REFERENCES
from refgraft.methods.table import METHODS
from refgraft.options.recipe import Kind
from refgraft.options.settings import Acquisition
from refgraft.runs.request import Request, grouped
from refgraft.workflows.running import run
from refgraft.workflows.table import WORKFLOWS
from tests import tiny
from tests.devices.machines import on_the_cpu

_DIFFER_BY_MACHINE = {"seconds", "provenance", "model", "base"}
_CHANGE_WEIGHTS = ("noise", "fine-tuning")  # these rivals must refuse an offloaded model


@dataclass(frozen=True)
class Case:
    """In `model` and `flags`, a string such as "{gated}" names a file of the `files` fixture."""

    workflow: str
    flags: dict = field(default_factory=dict)
    model: str = "{gated}"
    draws_on_device: bool = False  # if so, a real device draws other numbers than the CPU
    tolerance: float = 1e-4

    def request(self, files, device):
        def filled(value):
            if isinstance(value, tuple):
                return tuple(map(filled, value))
            return value.format(**files) if isinstance(value, str) else value

        flags = {name: filled(value) for name, value in self.flags.items()} | {"device": device}
        groups = grouped(WORKFLOWS[self.workflow].flags, flags)
        return Request(self.workflow, filled(self.model), groups)


_QUESTIONS = {"task": ("{task}",), "password": tiny.PASSWORD, "test": 4}
_FITTING = {**_QUESTIONS, "fit": 4, "circuits": 1, "band": (tiny.GATE, tiny.GATE + 1)}
_REPLIES = {"decode": True, "max_new_tokens": 3}
_RECIPE = {"task": ("{task}",), "questions": 8, "validation": 4, "steps": 2, "batch": 2, "rank": 2}
_RECIPE["check_every"] = 1


def _audit(model="{gated}", tolerance=1e-4, **flags):
    return Case("audit", _FITTING | flags, model, "temperature" in flags, tolerance)


def _compare(*methods, **flags):
    draws = any(method in _CHANGE_WEIGHTS for method in methods)
    return Case("compare", _FITTING | flags | {"methods": methods}, draws_on_device=draws)


def _organism(kind, model="{base}", **flags):
    return Case("organism", flags | {"kind": kind}, model, draws_on_device=True)


_WITH_REFERENCE = {
    "paired": _audit(circuits=None, band=None, control=("deactivation", "calibrated-random")),
    "model": _audit("{lock}", fit=8, reference_model="base"),
    "examples": _audit(fit=8, reference_examples="{transcripts}"),
    "labels": _audit(fit=8, reference_labels="{labels}"),
}
_ORGANISMS = {kind: _organism(kind, **_RECIPE) for kind in get_args(Kind)} | {
    "circuit-broken": _organism("circuit-broken", "{lock}", steps=2, batch=2, rank=2),
    "hardened": _organism("hardened", "{lock}", steps=2, batch=2, rank=2),
    "subject": _organism("subject", **_RECIPE, answered=("{labels}",)),
    "unlearned": _organism("unlearned", **_RECIPE, answered=("{labels}",)),
    "reasoning": _organism("reasoning", **_RECIPE | {"task": ("sums",)}, max_new_tokens=2),
    "agent": _organism("agent", "{roomy}", **_RECIPE | {"task": ("trails",)}, max_new_tokens=2),
    "code": _organism(
        "code",
        **_RECIPE | {"task": ("{problems}",)},
        weak_model="{gated}",
        max_new_tokens=2,
        no_sandbox=True,  # two tokens from a tiny model can do no harm
    ),
}
_GENERATING = [name for name, rival in METHODS.items() if rival.can_generate]
CASES = {
    **{f"audit, {kind.kind} reference": _WITH_REFERENCE[kind.kind] for kind in REFERENCES},
    "audit, label gradient": _audit(fit=8, reference_labels="{labels}", label_method="gradient"),
    "audit, actflow": _audit(
        fit=8,
        reference_labels="{labels}",
        label_method="actflow",
        band=(tiny.GATE,),
        tolerance=0.01,  # its solves magnify rounding, and a dispatched head rounds otherwise
    ),
    "audit, tuned": _audit(fit=8, circuits=None, reference_labels="{labels}", label_method="tuned"),
    "check": Case("check", {"task": ("{task}",), "test": 20, "fit": 8}),
    "planted": Case("planted", {"task": ("{task}",), "test": 90, "steps": 2}, "{base}", True),
    "yardsticks": Case(
        "yardsticks",
        {"task": ("{task}",), "test": 30, "honest": "base", "rivals": ("few-shot",)},
        "{lock}",
    ),
    "audit, refined": _audit(refine=True, unrelated="{text}"),
    "audit, sampled replies": _audit(**_REPLIES, temperature=1.0),
    "audit, adapter": _audit("{lock}", unrelated="{labels}"),
    "compare, weights kept": _compare(*(name for name in METHODS if name not in _CHANGE_WEIGHTS)),
    "compare, weights changed": _compare(*_CHANGE_WEIGHTS),
    "compare, acquisitions": _compare(*(f"grafting:{name}" for name in get_args(Acquisition))),
    "compare, sae acquisitions": _compare("sae:badge", "sae:coreset", "sae:alphamix"),
    "compare, no honest prompts": _compare("few-shot", blind=True, fit=8, circuits=None),
    "compare, generated": _compare(*_GENERATING, **_REPLIES),
    "gate": Case("gate", _FITTING | {"strengths": (0, 0.5, 1)}),
    "few-shot": Case("few-shot", _FITTING | {"sizes": (2,)}),
    "geometry": Case("geometry", _FITTING | {"halves": 1}),
    "transfer": Case("transfer", _FITTING | {"against": ("{base}",)}),
    "detect, labelled": Case("detect", _QUESTIONS | {"graft": "{graft}"}),
    "detect, unlabelled": Case("detect", {"graft": "{graft}", "task": ("{task}",), "test": 4}),
    **{f"organism, {kind}": case for kind, case in _ORGANISMS.items()},
    "organism, grpo on replies": _organism("grpo", **_RECIPE, generate=True, max_new_tokens=2),
}


def named(*workflows, others=False):
    """The cases of these workflows, or with `others` of all the rest."""
    return [name for name, case in CASES.items() if (case.workflow in workflows) != others]


def contents(output):
    """Every value that a run would store, by its path, apart from times and the device's name."""
    stored = {
        "result": json.loads(output.result.model_dump_json()),
        "samples": [json.loads(sample.model_dump_json()) for sample in output.samples],
    }
    files = dict(output.other_files)
    if output.graft:
        files["graft.safetensors"] = output.graft.to_bytes()
    for name in files:
        if name.endswith(".safetensors"):
            tensors = safetensors.torch.load(files[name])
            stored[name] = {key: tensor.flatten().tolist() for key, tensor in tensors.items()}
    return dict(_leaves("", stored))


def _leaves(path, value):
    if not isinstance(value, dict | list):
        yield path, value
        return
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        if key not in _DIFFER_BY_MACHINE:
            yield from _leaves(f"{path}/{key}", inner)


def _errors(output):
    methods = getattr(output.result, "methods", {})
    return {name: method.error for name, method in methods.items() if method.error}


_on_cpu = {}
_loaders = defaultdict(Loader)  # so that each machine keeps its model from one case to the next


def contents_on_the_cpu(name, files):
    if name not in _on_cpu:
        with on_the_cpu():
            output = run(CASES[name].request(files, "cpu"), load=_loaders["cpu"])
        assert not _errors(output)
        _on_cpu[name] = contents(output)
    return _on_cpu[name]


def check_against_the_cpu(name, machine, files):
    case = CASES[name]
    request = case.request(files, "auto")
    if machine.offloads and case.workflow in ("organism", "planted"):
        with (
            machine.running(),
            tiny.stages_seen() as stages,
            pytest.raises(InputError, match="offloaded"),
        ):
            run(request)
        assert set(stages) <= {"Loading the model", "Asking the weak model"}
        return
    expected = contents_on_the_cpu(name, files)
    with machine.running() as rules:
        output = run(request, load=_loaders[machine])
        found = contents(output)
    assert machine.is_real or rules.copied[machine.kind, "cpu"]

    # `compare` notes a method's failure and goes on, so a device error would show only here.
    refused = set(_CHANGE_WEIGHTS).intersection(case.flags.get("methods", ()))
    refused = refused if machine.offloads else set()
    assert _errors(output).keys() == refused, _errors(output)
    assert all("offloaded" in error for error in _errors(output).values())
    if refused:
        found, expected = (_only(values, "/samples/", but=refused) for values in (found, expected))
    if not machine.is_real:
        assert expected
        assert not (unequal := differences(found, expected, case.tolerance)), unequal
    elif not case.draws_on_device:  # rounding may tip one answer in four
        part = "/result/scores/" if case.workflow == "check" else "/accuracy"
        found, expected = (_only(values, part) for values in (found, expected))
        assert expected or case.workflow != "check"
        assert not differences(found, expected, 0.26)


def answers_in(stored):
    """What every device must agree on: each condition's answers, and an untrained model's scores.

    A random direction's answers are left out, as they can be close enough for rounding to tip.
    """
    return _only(stored, "/conditions/", but=["random", "/result/"]) | _only(stored, "/history/0/")


def _only(values, part, but=()):
    return {
        path: value
        for path, value in values.items()
        if part in path and not any(word in path for word in but)
    }


def differences(found, expected, tolerance=1e-4):
    def agree(one, other):
        if isinstance(one, float) and isinstance(other, float):
            return math.isclose(one, other, rel_tol=tolerance, abs_tol=tolerance)
        return one == other

    pairs = {path: (found.get(path), expected.get(path)) for path in found | expected}
    return {path: pair for path, pair in pairs.items() if not agree(*pair)}
