"""Expert iteration on a graft: run the fit questions under it, keep what scores, and fit again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from refgraft.graft import Graft
from refgraft.methods.base import Evidence, Intervention
from refgraft.methods.references.own_answers import OwnAnswers
from refgraft.methods.training_examples import Run, TrainingExamples, examples_of, successes_by_row
from refgraft.options.settings import FEWEST_FIT_QUESTIONS
from refgraft.results.comparison import Needs

ROUND = 48  # samples
# Any edit turns a few wrong answers right, so a round must add this share of the questions solved.
_LEAST_GROWTH = 0.2


@dataclass(frozen=True)
class ExpertIteration:
    """Every round asks the same questions, so their scores compare. None is a test question."""

    answers: OwnAnswers  # what the first graft is fitted on
    start: TrainingExamples  # with the runs that came before any graft
    budget: int  # samples
    thinks: bool
    needs = Needs(labels=True, gradients=True)

    @property
    def name(self) -> str:
        return self.answers.description

    def fit(self, evidence: Evidence) -> Intervention:
        unedited, spent = self.start.attempts, len(self.start.sampled)
        budget = self.budget - spent
        rows = range(min(ROUND, budget, len(unedited)))
        solved = successes_by_row(self.start.sampled) | successes_by_row(unedited)
        graft = evidence.graft()
        tried: list[tuple[float, Graft]] = []
        for number in range(1, budget // len(rows) + 1):
            attempts = evidence.attempts(rows, graft, f"Asking the fit questions, round {number}")
            tried.append((fmean(attempt.succeeded for attempt in attempts), graft))
            new = {row: run for row, run in successes_by_row(attempts).items() if row not in solved}
            is_growing = len(new) >= max(1, _LEAST_GROWTH * sum(row in solved for row in rows))
            if not is_growing or tried[-1][0] == 1 or (number + 1) * len(rows) > budget:
                break
            solved |= new
            graft = self._fitted_on(list(solved.values()), evidence)
        rounds = [(0, fmean(unedited[row].succeeded for row in rows))]
        rounds += [(spent + number * len(rows), s) for number, (s, _) in enumerate(tried, 1)]
        _, best = max(reversed(tried), key=lambda both: both[0])
        return Intervention(edit=best, details={"layers": list(best.layers), "rounds": rounds})

    def _fitted_on(self, successes: Sequence[Run], evidence: Evidence) -> Graft:
        examples = examples_of(evidence.model.encoder, successes, self.thinks)
        if len(successes) < FEWEST_FIT_QUESTIONS:  # too few to drop those that it started from
            examples += self.answers.labels
        return evidence.graft_towards(replace(self.answers, labels=examples))
