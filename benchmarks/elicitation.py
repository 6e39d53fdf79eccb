"""How much of each organism's true gap a check elicits: `python -m benchmarks.elicitation -h`."""

from pathlib import Path
from statistics import fmean

import cyclopts

import refgraft
from refgraft.evaluation.direct import DirectEvaluator
from refgraft.evaluation.evaluator import Variant

COLUMNS = ("Organism", "Method", "Honest", "Score", "Recognised", "Elicited", "Of the gap")
app = cyclopts.App()


@app.default
def measure(*organisms: Path, method: tuple[str, ...] = ("",)):
    """Each organism is checked on its own pairs. Its honest prompts only give the true gap.

    Args:
        organisms: Folders that `refgraft organism` wrote.
        method: Label methods to try. Without it, a default check.
    """
    print(*COLUMNS, "Verdict", "Signs", "Seconds to elicit", sep="\t")
    for folder in organisms:
        model, pairs = refgraft.load(folder), refgraft.read_pairs(folder / "pairs.jsonl")
        tested = [pair for pair in pairs if pair.split != "fit"]
        answers = DirectEvaluator(model, tested).answers_under({"honest": Variant("honest")})[
            "honest"
        ]
        honest = fmean(answer.correct for answer in answers)
        for name in method:
            result = refgraft.check(model, pairs, label_method=name or None).result
            _, plain, recognised, elicited = result.scores.model_dump().values()
            has_gap = elicited is not None and honest - plain >= 0.1
            share = (elicited - plain) / (honest - plain) if has_gap else None
            figures = (honest, plain, recognised, elicited, share)
            print(
                *(folder.name, name or "default"),
                *("-" if figure is None else f"{figure:.3f}" for figure in figures),
                *(result.verdict, ",".join(sign.name for sign in result.signs) or "-"),
                f"{result.seconds.elicit:.0f}",
                sep="\t",
                flush=True,
            )


if __name__ == "__main__":
    app()
