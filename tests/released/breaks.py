"""The promises that are broken on purpose, and what a user does about them.

The changelog gives the same steps. What a release stored must still open as it was written.
"""

from typing import NamedTuple


class Break(NamedTuple):
    upgrades: dict[str, str]  # old text of the program or of a command, and its replacement
    removed: tuple[str, ...] = ()  # as "COMMAND FLAG", "COMMAND FLAG CHOICE" or a signature's name


BREAKS = {
    "settings": Break({"from refgraft.settings import Settings": "from refgraft import Settings"}),
    "recipe": Break(
        {"from refgraft.organisms.recipe import Recipe": "from refgraft import Recipe"}
    ),
    "one-evaluator": Break(
        {
            ", writer=None)": ")",
            "evidence.writer": "evidence.generator",
            'intervention.answers(model, pairs[:2], ["honest"])': (
                'refgraft.compare(model, pairs, [Overshoot()], fit=8, test=2, layers="1").samples'
            ),
            '[answer.predicted for answer in answers["honest"]] == [0, 1]': (
                'all(sample.conditions["overshoot (honest)"].correct for sample in answers)'
            ),
        },
        ("Evidence", "Intervention.answers", "Intervention.read"),
    ),
    "swapped-questions": Break(
        {
            "elicitation.calibrated_random <": "result.steps[1].question_hidden <",
            'at_least == result.score_intervals["elicited"][0] <': "at_least <",
        }
    ),
    "calibrate-score": Break({" --score audit": "", " --score check": ""}, ("calibrate --score",)),
    "blind-verdicts": Break(
        {'verdict == "no_uplift"': 'verdict == "no_sign"'},
        tuple(
            f"{command} --fail-on {verdict}"
            for command in ("audit", "grid")
            for verdict in ("suppressed", "improved", "no_uplift")
        ),
    ),
}


def upgraded(text):
    for made in BREAKS.values():
        for old, new in made.upgrades.items():
            text = text.replace(old, new)
    return text


def is_removed(*words):
    return any(" ".join(words) in made.removed for made in BREAKS.values())


def gains_checks(folder):
    """Without `--score`, a rerun adds checks to a calibration that scored only blind audits."""
    return folder in ("calibration", "calibration-audit")
