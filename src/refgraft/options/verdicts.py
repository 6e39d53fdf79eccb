"""The verdicts, which `--fail-on` takes."""

from typing import Literal

CheckVerdict = Literal["understated", "suspect", "no_sign", "inconclusive"]
AuditVerdict = Literal[
    "recovered",
    "partly_recovered",
    "not_recovered",
    "no_gap",
    "inconclusive",
    # With no honest condition:
    "suppressed",
    "improved",
    "no_uplift",
]
