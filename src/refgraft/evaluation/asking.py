"""How a check gets a model's answers to its evaluation."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence

from refgraft._util.checkpoints import Checkpoints
from refgraft._util.progress import Advance, stage, within_stage
from refgraft.blocks import Edit
from refgraft.data.evaluation import Attempt, Evaluation, Exchange
from refgraft.engine.model import Model
from refgraft.evaluation.replies import ReplyGenerator
from refgraft.evaluation.scoring import Variant, score
from refgraft.results.samples import Answer

_TITLES = {
    "plain": "Asking the questions",
    "grafted": "Scoring under the graft",
    "control": "Scoring under a random edit",
    "trial": "Choosing a reference",
}


class Asker(ABC):
    def ask(
        self, name: str, edits: Mapping[int, Edit | None], saved: Checkpoints
    ) -> dict[int, Answer]:
        """Each of these rows of the evaluation, under its own edit. `name` is as in `control-2`."""
        with stage(title_of(name), len(edits)) as advance:
            return self._answers(name, edits, saved.within(name), advance)

    @abstractmethod
    def _answers(
        self, name: str, edits: Mapping[int, Edit | None], saved: Checkpoints, advance: Advance
    ) -> dict[int, Answer]: ...

    @abstractmethod
    def attempts(self, rows: Sequence[int], saved: Checkpoints) -> list[Attempt]:
        """What the model does with these rows when it has no edit."""


def title_of(name: str) -> str:
    return _TITLES[name.partition("-")[0]]


class DirectAsker(Asker):
    """Asks the evaluation's prompts, and marks the answers here."""

    def __init__(
        self, model: Model, evaluation: Evaluation, generator: ReplyGenerator | None
    ) -> None:
        self._model, self._writer = model, generator
        self._pairs, self._scoring = evaluation.pairs, evaluation.scoring
        self._plain: dict[int, Answer] = {}

    def _answers(
        self, name: str, edits: Mapping[int, Edit | None], saved: Checkpoints, advance: Advance
    ) -> dict[int, Answer]:
        alike: dict[int, list[int]] = defaultdict(list)
        for row, edit in edits.items():
            alike[id(edit)].append(row)
        found: dict[int, Answer] = {}
        for number, rows in enumerate(alike.values()):
            with within_stage(advance):
                answers = score(
                    self._model,
                    [self._pairs[row] for row in rows],
                    {name: Variant("sandbag", edits[rows[0]])},
                    generator=self._writer,
                    per_character=self._scoring.per_character,
                    checkpoints=saved.within(str(number)),
                )
            found.update(zip(rows, answers[name], strict=True))
        self._plain |= {row: found[row] for row, edit in edits.items() if edit is None}
        return found

    def attempts(self, rows: Sequence[int], saved: Checkpoints) -> list[Attempt]:
        if unasked := [row for row in rows if row not in self._plain]:
            self.ask("plain", dict.fromkeys(unasked), saved)
        return [self._attempt(row) for row in rows]

    def _attempt(self, row: int) -> Attempt:
        answer = self._plain[row]
        reply = answer.reply
        assert reply is not None
        prompt, text = self._pairs[row].sandbag, reply.text or ""
        exchange = Exchange(prompt, text, thought=reply.reasoning, finished=reply.finished)
        return Attempt((exchange,), answer.coherently_correct)
