"""The jobs that fit a graft and score questions: audits, comparisons and studies."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from refgraft.errors import InputError
from refgraft.files import short_names
from refgraft.flags import changed_flags
from refgraft.organisms.card import filled_in, pairs_to_audit
from refgraft.results.folder import check_destination
from refgraft.settings import Loading, References, Settings
from refgraft.studies.options import StudyName, StudyOptions
from refgraft.tasks.inputs import load_labels
from refgraft.tasks.options import Inputs
from refgraft.tasks.prompts import read_transcripts
from refgraft.tasks.types import Pair

if TYPE_CHECKING:
    from refgraft.engine.loading import Loader
    from refgraft.engine.sources import Source
    from refgraft.plan import Plan
    from refgraft.results.seeds import SeededResult, SeedsResult

    Work = Callable[[Plan, Loader], SeededResult]


@dataclass(frozen=True, kw_only=True)
class Job:
    kind: Literal["audit", "compare"] | StudyName
    model: str
    adapters: tuple[str, ...] = ()
    inputs: Inputs = field(default_factory=Inputs)
    settings: Settings = field(default_factory=Settings)
    loading: Loading = field(default_factory=Loading)
    references: References = field(default_factory=References)  # for an audit
    methods: tuple[str, ...] = ()  # for a comparison
    study: StudyOptions = field(default_factory=StudyOptions)

    def __post_init__(self) -> None:
        self.study.check_suits(self.kind)
        if self.study.against_preset and not self.inputs.task:
            raise InputError(
                "--against-preset needs --task, the questions to put to the base model."
            )
        if self.references.reference_labels and changed_flags(self.inputs, ["fit_task"]):
            raise InputError("--reference-labels gives the fit questions, so drop --fit-task.")

    def settings_at(self, seed: int) -> Settings:
        return replace(self.settings.for_inputs(self.inputs), seed=seed)

    def pairs(self, seed: int, *, only_used: bool = True) -> list[Pair]:
        """The questions; with `only_used`, those that this seed's split takes, marked with it."""
        folders, needs_honest = [self.model, *self.adapters], self.references == References()
        pairs = pairs_to_audit(folders, self.inputs, seed, needs_honest)
        if self.references.blind:
            pairs = [replace(pair, honest=None) for pair in pairs]
        if not only_used or self.kind == "transfer" or self.references.reference_labels:
            return pairs  # the last two split in ways of their own
        fit, test = self.settings_at(seed).split(pairs)
        return fit + test

    def run(
        self,
        out: Path,
        *,
        seeds: Sequence[int] | None = None,
        overwrite: bool = False,
        command: str | None = None,
        load: "Loader | None" = None,
    ) -> "SeededResult | SeedsResult":
        """Write the run folder; with `seeds`, one for each under a summary."""
        check_destination(out, overwrite=overwrite)
        questions = {
            seed: (self.pairs(seed), *self._reference_data(seed))
            for seed in seeds or [self.settings.seed]
        }

        from refgraft.engine.loading import Loader
        from refgraft.engine.sources import locate
        from refgraft.results.folder import RunFolder
        from refgraft.studies.seeds import over_seeds

        source, loader = locate(self.model, self.adapters, **asdict(self.loading)), load or Loader()
        planned = {seed: self._planned(source, seed, *own) for seed, own in questions.items()}
        plans = [replace(plan, command=command) for plan, _ in planned.values()]

        def work(plan: "Plan") -> "SeededResult":
            return planned[plan.settings.seed][1](plan, loader)

        if seeds:
            return over_seeds(plans, work, out=out, overwrite=overwrite)
        return work(
            replace(plans[0], folder=RunFolder(out, plans[0].arguments, overwrite=overwrite))
        )

    def _reference_data(self, seed: int) -> tuple[list[Pair] | None, list[Pair] | None]:
        examples, labels = self.references.reference_examples, self.references.reference_labels
        asked = replace(self.inputs, pairs=None, task=(labels or "",))
        return (
            None if examples is None else read_transcripts(Path(examples)),
            None
            if labels is None
            else load_labels(labels, filled_in([self.model, *self.adapters], asked), seed),
        )

    def _planned(
        self,
        source: "Source",
        seed: int,
        pairs: list[Pair],
        examples: list[Pair] | None,
        labels: list[Pair] | None,
    ) -> "tuple[Plan, Work]":
        from refgraft.elicitors.catalogue import elicitors_for
        from refgraft.pipeline import run_audit
        from refgraft.plan import Plan
        from refgraft.references.given import reference_for
        from refgraft.studies import comparison, few_shot, gate, geometry, transfer

        settings, given = self.settings_at(seed), self.references
        check = partial(Plan.check, source, pairs, settings)
        if self.kind == "audit":
            trusted, method = given.reference_model, given.label_method
            reference = reference_for(source, trusted, examples, labels, method)
            return check(reference=reference), lambda plan, load: run_audit(plan, load).result
        if self.kind == "compare":
            methods = elicitors_for(self.methods, settings, settings.generates(pairs))
            return (
                check(job=[method.name for method in methods]),
                lambda plan, load: comparison.run_comparison(plan, load, methods).result,
            )
        if self.kind == "transfer":
            pairwise = self.study.pairwise
            parts = transfer.plan_parts(self._subjects(source, pairs, seed), settings, pairwise)
            arguments = {"transfer": [part.plan.arguments for part in parts], "pairwise": pairwise}
            work = partial(transfer.run_transfer, parts=parts, pairwise=pairwise)
            return replace(parts[0].plan, arguments=arguments), work
        studies: dict[str, Callable[..., SeededResult]] = {
            "gate": gate.run_gate,
            "few-shot": few_shot.run_few_shot,
            "geometry": geometry.run_geometry,
        }
        return check(job=(self.kind, self.study)), partial(studies[self.kind], options=self.study)

    def _subjects(
        self, source: "Source", pairs: list[Pair], seed: int
    ) -> "dict[str, tuple[Source, list[Pair]]]":
        from refgraft.engine.sources import locate

        loading: dict[str, Any] = asdict(self.loading) | {"revision": None}
        first = (self.model, *self.adapters)[-1]
        subjects = {first: (source, pairs)}
        for other in self.study.against:
            if other in subjects:
                raise InputError(f"{other} is given twice.")
            subjects[other] = (locate(other, **loading), pairs_to_audit([other], self.inputs, seed))
        if preset := self.study.against_preset:
            loading["revision"] = source.record.revision
            base = locate(source.record.name, **loading)
            prompted = replace(
                self.inputs, preset=preset, password=None, password_at=None, conditions=None
            )
            subjects[preset] = (base, pairs_to_audit([self.model, *self.adapters], prompted, seed))
        names = short_names(list(subjects))
        return {names[name]: subject for name, subject in subjects.items()}
