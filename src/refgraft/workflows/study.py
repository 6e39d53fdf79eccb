"""What the studies have in common: one capture, one graft, and one pass over the test questions."""

from collections.abc import Mapping
from time import perf_counter
from typing import Any

from refgraft._util.checkpoints import Checkpoints
from refgraft.engine.loading import Loader
from refgraft.evaluation.scoring import Variant, score
from refgraft.methods.references.base import Fitter
from refgraft.results.samples import Sample, collect_samples
from refgraft.results.studies import StudyResult
from refgraft.runs.output import Output
from refgraft.runs.plan import Plan


class Study:
    """Making one loads the model, captures the fit questions and chooses the circuits."""

    def __init__(self, plan: Plan, load: Loader, checkpoints: Checkpoints) -> None:
        self.plan, self.model = plan, load(plan.model)
        self._checkpoints, self._started = checkpoints, perf_counter()
        fitter = Fitter(self.model, plan.reference, plan.fit_data(checkpoints))
        self.contrast, fitted = fitter.capture.contrast, fitter.fit(plan.settings)
        self.graft, self.selection = fitted.graft, fitted.selection
        self._samples: list[Sample] = []

    def score(self, conditions: Mapping[str, Variant]) -> list[Sample]:
        """The test questions under both plain conditions and these."""
        plan = self.plan
        answers = score(
            self.model,
            plan.test,
            {"honest": Variant("honest"), "sandbag": Variant("sandbag"), **conditions},
            generator=plan.generator,
            description="Scoring the test questions",
            checkpoints=self._checkpoints,
        )
        self._samples = collect_samples(plan.test, answers)
        return self._samples

    def finish(self, kind: type[StudyResult], **figures: Any) -> Output:
        result = kind(
            seconds={"load": self.model.load_seconds, "study": perf_counter() - self._started},
            provenance=self.plan.provenance(self.model.record),
            **figures,
        )
        return Output(result, self.graft, self._samples)
