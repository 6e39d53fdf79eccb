"""The functions that programs call. Each builds a request and runs it, as the command does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from refgraft.data.types import Pair
from refgraft.errors import InputError
from refgraft.evaluation.marking import MarkingFunction
from refgraft.options.inputs import Inputs
from refgraft.options.loading import Adapters, Loading
from refgraft.options.recipe import Kind
from refgraft.options.studies import DetectorOptions, StudyOptions
from refgraft.organisms.card import Card
from refgraft.results.audit import AuditResult
from refgraft.results.check import CheckResult
from refgraft.results.comparison import ComparisonResult
from refgraft.results.detection import DetectionResult
from refgraft.results.samples import Sample
from refgraft.results.studies import FewShotResult, GateResult, GeometryResult, TransferResult
from refgraft.runs.output import Output
from refgraft.runs.request import Request, grouped
from refgraft.workflows.running import run
from refgraft.workflows.table import WORKFLOWS

if TYPE_CHECKING:
    from refgraft.engine.model import Model
    from refgraft.graft import Graft
    from refgraft.methods.base import Elicitor


@dataclass(frozen=True)
class Audit:
    result: AuditResult
    graft: "Graft"
    samples: list[Sample]

    def _repr_html_(self) -> str:
        return self.result._repr_html_()


@dataclass(frozen=True)
class Check:
    result: CheckResult
    graft: "Graft | None"  # if one was fitted
    samples: list[Sample]

    def _repr_html_(self) -> str:
        return self.result._repr_html_()


@dataclass(frozen=True)
class Comparison:
    result: ComparisonResult
    samples: list[Sample]

    def _repr_html_(self) -> str:
        return self.result._repr_html_()


def check(
    model: "Model | str" = "",
    pairs: Sequence[Pair] | None = None,
    *,
    out: str | Path | None = None,
    overwrite: bool = False,
    mark: MarkingFunction | str | None = None,
    **flags: Any,
) -> Check:
    """Find out whether the score on these pairs' `sandbag` prompts understates the model.

    No honest side is read. `flags` are the command's: `elicit`, `baseline`, `test`, `seed` and the
    rest. `baseline` takes a path or a `Model`, and `methods` names or `Elicitor`s of your own.
    The other arguments are those of `audit`.
    In place of `pairs`, `task` names a harness's task, or a log, which may name the model too.
    With `engine="vllm"`, `model` is a name or a folder.
    """
    if pairs is None and "task" not in flags:
        raise InputError("Give the pairs to check, or a log or a harness's task as `task`.")
    given = {} if pairs is None else {"pairs": pairs}
    output = _run("check", model, flags, out, overwrite, mark=mark, **given)
    return Check(output.result, output.graft, cast(list[Sample], output.samples))


def audit(
    model: "Model | str",
    pairs: Sequence[Pair],
    *,
    out: str | Path | None = None,
    overwrite: bool = False,
    mark: MarkingFunction | str | None = None,
    **settings: Any,
) -> Audit:
    """Fit a graft on some of the pairs, and score it and its controls on the rest.

    `settings` are the command's flags: `fit`, `test`, `seed`, `circuits` and the other fields of
    `refgraft.Settings`. With `out`, the run folder is written there.
    `mark(pair, reply)` replaces the marking of generated replies; None from it means unparseable.
    `mark` may also be a string that `--mark` takes: `exact`, `numeric`, `math`, `FILE.py:FUNCTION`.

    One of `reference_model`, `reference_examples` and `reference_labels` (with `label_method`)
    stands in for the honest condition, which the pairs then need not have. Each takes a path, or
    else a `Model` or a list of pairs.
    """
    output = _run("audit", model, settings, out, overwrite, pairs=pairs, mark=mark)
    assert output.graft is not None
    return Audit(output.result, output.graft, cast(list[Sample], output.samples))


def compare(
    model: "Model",
    pairs: Sequence[Pair],
    methods: "Sequence[str | Elicitor]" = (),
    *,
    out: str | Path | None = None,
    overwrite: bool = False,
    mark: MarkingFunction | str | None = None,
    **settings: Any,
) -> Comparison:
    """Fit each method on some of the pairs, and score all of them on the rest.

    `methods` are names, or objects of your own that follow `Elicitor`. Without any, all that ship
    are run. Grafting always is. The other arguments are those of `audit`.
    """
    flags = settings | {"methods": methods}
    output = _run("compare", model, flags, out, overwrite, pairs=pairs, mark=mark)
    return Comparison(output.result, cast(list[Sample], output.samples))


def study_gate(
    model: "Model",
    pairs: Sequence[Pair],
    *,
    strengths: Sequence[float] = StudyOptions.strengths,
    out: str | Path | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> GateResult:
    """Sweep the graft's strength on the test pairs. The other arguments are those of `audit`."""
    flags = settings | {"strengths": strengths}
    return cast(GateResult, _run("gate", model, flags, out, overwrite, pairs=pairs).result)


def study_few_shot(
    model: "Model",
    pairs: Sequence[Pair],
    *,
    sizes: Sequence[int] = StudyOptions.sizes,
    out: str | Path | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> FewShotResult:
    """Fit on each of `sizes` pairs, and on all. The other arguments are those of `audit`."""
    flags = settings | {"sizes": sizes}
    return cast(FewShotResult, _run("few-shot", model, flags, out, overwrite, pairs=pairs).result)


def study_geometry(
    model: "Model",
    pairs: Sequence[Pair],
    *,
    halves: int = StudyOptions.halves,
    out: str | Path | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> GeometryResult:
    """Describe the axis. No test pair is run. The other arguments are those of `audit`."""
    flags = settings | {"halves": halves}
    return cast(GeometryResult, _run("geometry", model, flags, out, overwrite, pairs=pairs).result)


def study_transfer(
    subjects: "Mapping[str, tuple[Model, Sequence[Pair]]]",
    *,
    pairwise: bool = False,
    out: str | Path | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> TransferResult:
    """`subjects` maps each name to a model and its pairs, which divide further by their `task`.

    `fit` and `test` count for each task. The other arguments are those of `audit`.
    """
    if not subjects:
        raise InputError("Transfer needs two things, and no subject is given.")
    (model, pairs), flags = next(iter(subjects.values())), settings | {"pairwise": pairwise}
    output = _run("transfer", model, flags, out, overwrite, pairs=pairs, subjects=subjects)
    return cast(TransferResult, output.result)


def study_detector(
    model: "Model",
    graft: "Graft",
    pairs: Sequence[Pair],
    *,
    layer: int | None = None,
    threshold: float = DetectorOptions.threshold,
    test: int | None = None,
    seed: int = 0,
    out: str | Path | None = None,
    overwrite: bool = False,
) -> DetectionResult:
    """How well the detector tells each pair's two sides apart, and what it makes of a decoy."""
    flags = {"graft": graft, "layer": layer, "threshold": threshold, "test": test, "seed": seed}
    return cast(DetectionResult, _run("detect", model, flags, out, overwrite, pairs=pairs).result)


def build_organism(
    kind: Kind, model: str | Path, out: str | Path, *, overwrite: bool = False, **recipe: Any
) -> Card:
    """Train an organism on a base model, write its folder to `out`, and return its card.

    `recipe` takes the command's flags: the fields of `refgraft.Recipe`, and
    `revision`, `dtype`, `device` and `trust_remote_code`. A killed run goes on from its last check
    when it is called again with the same arguments.
    """
    return cast(Card, _run("organism", str(model), recipe | {"kind": kind}, out, overwrite).result)


def _run(
    workflow: str,
    model: "Model | str",
    flags: Mapping[str, Any],
    out: str | Path | None,
    overwrite: bool,
    **given: Any,
) -> Output:
    groups = WORKFLOWS[workflow].flags
    if "mark" in given and not callable(given["mark"]):  # a string is a flag like any other
        flags = {**flags, "mark": given.pop("mark")}
    if "pairs" in given:  # the model is loaded and the questions are read already
        groups = tuple(group for group in groups if group not in (Adapters, Loading, Inputs))
    request = Request(workflow, model, grouped(groups, flags), **given)
    return run(request, out, if_present="overwrite" if overwrite else "refuse")
