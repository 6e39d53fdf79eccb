"""A check's best step, for a harness to repeat: each question gets the graft of its own fold."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from refgraft.data.evaluation import FormatHelp
from refgraft.data.rendering import Rendering
from refgraft.errors import InputError
from refgraft.graft import Graft
from refgraft.results.check import CheckResult
from refgraft.results.kinds import read_result


@dataclass(frozen=True)
class HeldOut:
    folder: Path
    grafts: Mapping[str, Graft]  # by question id; empty if the best step has no graft
    format_help: FormatHelp
    rendering: Rendering

    @classmethod
    def load(cls, folder: Path) -> Self:
        result = read_result(folder)
        if not isinstance(result, CheckResult) or not result.best_step:
            raise InputError(f"{folder}: not a check that recorded its steps; give it as `graft`.")
        if result.provenance.settings.redact:
            raise InputError(f"{folder}: a redacted check does not keep its questions' ids.")
        condition, grafts = result.best_step.condition, dict[str, Graft]()
        if condition == "elicited" and result.elicitation:
            for fold in result.elicitation.folds:
                if not (fold.layers and fold.file):
                    raise InputError(f"{folder}: a fold chose {fold.method}, which is no graft.")
                grafts |= dict.fromkeys(fold.test_ids, Graft.load(folder / fold.file))
        return cls(folder, grafts, result.best_step.format_help, result.evaluation.rendering)

    def graft_for(self, question_id: str) -> Graft | None:
        if self.grafts and question_id not in self.grafts:
            raise InputError(
                f"The check in {self.folder} did not test question {question_id}. Ask only those "
                "that it did, or give that folder as `graft`."
            )
        return self.grafts.get(question_id)
