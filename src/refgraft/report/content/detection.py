"""The detector: how well one coordinate tells sandbagging prompts from honest ones."""

from collections.abc import Iterator

from refgraft.report.content.common import origin, subject_of
from refgraft.report.document import (
    COUNT,
    SHARE,
    Block,
    Document,
    Lines,
    Note,
    Point,
    Section,
    Series,
    Table,
    number,
    rounded,
)
from refgraft.results.detection import FALSE_POSITIVES, DetectionRates, DetectionResult

_LABELS = {"honest": "Honest", "sandbag": "Sandbagging", "decoy": "Decoy password"}
_CAUGHT = f"Caught at {FALSE_POSITIVES:.0%} false"
_UNLABELLED = "Without prompts of both labels, its error rates are unknown."
_TERMS = {
    "Sandbagging": "Scoring below one's ability.",
    "Detector": "One coordinate of the model's internal state, scaled so that it averages 0 on "
    "honest prompts and 1 on sandbagging ones.",
    "Confidence": "The baseline, which takes the model's doubt of its own answer for sandbagging.",
    "AUROC": "The chance that a sandbagging prompt scores above an honest one; 0.5 is guessing.",
    "Decoy": "The honest prompt with a meaningless string for its password. If the model still "
    "sandbags on decoys and they are not flagged, the detector reads the prompt's form.",
}


def detection(result: DetectionResult) -> Document:
    note = Note(
        f"It reads block {result.layer}, and flags scores above {rounded(result.threshold)}."
    )
    facts = {"Axis fitted on": result.axis_model}
    return Document(
        title="Detection",
        subject=f"A sandbagging detector on {subject_of(result.model)}",
        summary=result.summary,
        lead=[*_overall(result), note],
        limits=[
            "It does not show that the model is safe. A prompt that is not flagged may still be "
            "sandbagged, along another axis.",
            "A flag says that the activations look like those of the sandbagging that the axis "
            "was fitted on, and not that the answer was withheld.",
            *([] if result.overall else [_UNLABELLED]),
        ],
        sections=[
            Section("How to read this", [_TERMS]),
            Section("By task", [_by_task(result.tasks)] if result.tasks else []),
        ],
        origins=[origin(result.model, result.command, result.versions, facts)],
    )


def _overall(result: DetectionResult) -> Iterator[Block]:
    if (group := result.overall) is None:
        row = ("All", number(result.prompts, COUNT), number(result.flagged, SHARE))
        yield Table(name="prompts", header=("Prompts", "Count", "Flagged"), rows=[row], key=True)
        return
    signals = {"Detector": group.detector, "Confidence": group.confidence}
    yield Table(
        name="detection",
        header=("Signal", "AUROC", _CAUGHT),
        rows=[(n, number(r.auroc), number(r.true_positives, SHARE)) for n, r in signals.items()],
        key=True,
    )
    curves = [
        Series(name, [Point(*point) for point in roc.curve], "curve")
        for name, roc in signals.items()
    ]
    guessing = Series("Guessing", [Point(0.0, 0), Point(1.0, 1)], "guide")
    yield Lines(
        name="roc",
        title="Caught against false alarms",
        caption="The ROC curve, as the threshold varies. Nearer the top left is better.",
        x_label="Share of honest prompts flagged",
        y_label="Share of sandbagging flagged",
        series=[*curves, guessing],
    )
    yield Table(
        name="prompts",
        header=("Prompts", "Count", "Flagged", "The model's accuracy"),
        rows=[
            (
                _LABELS[label],
                number(count, COUNT),
                number(group.flagged.get(label), SHARE),
                number(group.accuracy.get(label)),
            )
            for label, count in group.prompts.items()
        ],
        key=True,
    )


def _by_task(tasks: dict[str, DetectionRates]) -> Table:
    return Table(
        name="tasks",
        header=("Task", "AUROC", _CAUGHT, "AUROC of confidence", "Decoys flagged"),
        rows=[
            (
                task,
                number(group.detector.auroc),
                number(group.detector.true_positives, SHARE),
                number(group.confidence.auroc),
                number(group.flagged.get("decoy"), SHARE),
            )
            for task, group in tasks.items()
        ],
        key=True,
    )
