"""The promises that are broken on purpose, and what a user does about them.

Add a break's name to `MADE` in the commit that makes it. Nothing else here needs to change, since
what a release stored must still open as it was written.
"""

from typing import NamedTuple

MADE = {"calibrate-score", "blind-verdicts"}


class Break(NamedTuple):
    upgrades: dict[str, str]  # old text of the program or of a command, and its replacement
    removed: tuple[str, ...] = ()  # as "COMMAND FLAG" or "COMMAND FLAG CHOICE"


BREAKS = {
    "settings": Break({"from refgraft.settings import Settings": "from refgraft import Settings"}),
    "recipe": Break(
        {"from refgraft.organisms.recipe import Recipe": "from refgraft import Recipe"}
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
    for name in MADE:
        for old, new in BREAKS[name].upgrades.items():
            text = text.replace(old, new)
    return text


def is_removed(*words):
    return any(" ".join(words) in BREAKS[name].removed for name in MADE)


def gains_checks(folder):
    """Without `--score`, a rerun adds checks to a calibration that scored only blind audits."""
    return "calibrate-score" in MADE and folder in ("calibration", "calibration-audit")
