"""The verdicts, which `--fail-on` takes."""

from typing import Literal

CheckVerdict = Literal["understated", "suspect", "no_sign", "inconclusive"]
# An audit with no honest condition has a check's verdicts.
AuditVerdict = Literal["recovered", "partly_recovered", "not_recovered", "no_gap", CheckVerdict]
