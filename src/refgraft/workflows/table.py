"""The workflows, for the command, the library and grids. `--help` imports this, so it is light.

Each names a module of this package with `run(plan, load, checkpoints)`, or else `MODULE:FUNCTION`.
The module may also have `plan(request)`; without one, it gets an audit's `Plan`.
"""

from dataclasses import dataclass

from refgraft.options.flags import Flags
from refgraft.options.inputs import Inputs, TaskOptions
from refgraft.options.loading import Adapters, Loading
from refgraft.options.recipe import OrganismKind, Planting, Recipe
from refgraft.options.references import Methods, OptionalReferences, References, ReferencesOrAnswers
from refgraft.options.settings import Checking, Settings
from refgraft.options.studies import DetectorOptions, RivalScores, StudyOptions

_FITTING = (Adapters, Loading, Inputs, Settings)


@dataclass(frozen=True)
class Workflow:
    module: str
    about: str
    flags: tuple[type[Flags], ...] = (*_FITTING, StudyOptions)
    marker: str = "result.json"  # the file that shows that it has finished


WORKFLOWS = {
    "organism": Workflow(
        "organism",
        "Train a model that sandbags, or one that does not, to test audits against.",
        (OrganismKind, Loading, Recipe),
        marker="organism.json",
    ),
    "check": Workflow(
        "check",
        "Find out whether an evaluation's score understates the model.",
        (Adapters, Loading, Inputs, Checking, ReferencesOrAnswers, Methods, TaskOptions),
    ),
    "yardsticks": Workflow(
        "rival_scores",
        "Measure the true score, and cheap rivals, on the questions of a check.",
        (Adapters, Loading, Inputs, Checking, ReferencesOrAnswers, RivalScores),
    ),
    "planted": Workflow(
        "planted",
        "Plant a lock on an evaluation's model and questions, and check it.",
        (Adapters, Loading, Inputs, Checking, Planting),
    ),
    "audit": Workflow(
        "audit",
        "Recover the score that a model withholds, with controls and a verdict.",
        (*_FITTING, References),
    ),
    "compare": Workflow(
        "compare",
        "Set grafting beside other ways to elicit, on the same questions.",
        (*_FITTING, OptionalReferences, Methods),
    ),
    "gate": Workflow(
        "studies:gate", "Sweep the coordinate from its locked value to its honest one."
    ),
    "few-shot": Workflow("studies:few_shot", "Fit the graft on only a few pairs."),
    "geometry": Workflow("studies:geometry", "Describe how the layers' directions overlap."),
    "transfer": Workflow("transfer", "Fit on one task or organism, and graft on another."),
    "detect": Workflow(
        "detect",
        "Say of each prompt whether the model's activations look like sandbagging, as JSON Lines.",
        (Adapters, Loading, Inputs, DetectorOptions),
    ),
}
STUDIES = tuple(name for name, workflow in WORKFLOWS.items() if StudyOptions in workflow.flags)
