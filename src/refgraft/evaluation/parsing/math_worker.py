"""The process that runs math-verify: two formulas a line in, one verdict a line out."""

import json
import logging
import re
import signal
import sys
from contextlib import suppress
from typing import Any

CPU_SECONDS = 5  # for one comparison. Processor time, so that a busy machine gives the same marks
MEMORY_BYTES = 2 * 2**30
RELATIVE_TOLERANCE = 1e-5


def serve() -> None:
    try:
        _set_limits()
        _forbid_evaluating_text()
        _compare("1", r"\frac{2}{2}")  # imports and warms the parser before any clock runs
    except Exception as error:
        print(repr(error), flush=True)
        return
    print("ready", flush=True)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # the signal ends the process
        try:
            verdict = _compare(*json.loads(line))
        except Exception:
            verdict = None
        print(json.dumps(verdict), flush=True)


def _set_limits() -> None:
    import resource

    logging.disable()
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    with suppress(ValueError):  # macOS has no such limit, and a lower one cannot be raised
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))


def _forbid_evaluating_text() -> None:
    """sympy passes any string that it is handed to `eval`. Allow only what can call nothing.

    The LaTeX parser hands it numerals, and sympy's own units hand it single names.
    """
    from sympy.parsing import sympy_parser

    parse_expr = sympy_parser.parse_expr

    def parse_harmless(text: str, *args: Any, **options: Any) -> Any:
        if not re.fullmatch(r"[-+\d./eE ]+|[A-Za-z]+", text):
            raise ValueError("not a numeral or a name")
        return parse_expr(text, *args, **options)

    sympy_parser.parse_expr = parse_harmless


def _compare(known: str, given: str) -> bool | None:
    from math_verify import verify

    first, second = _parse(known), _parse(given)
    if first is None or second is None:
        return None
    if _differ_in_notation(known, given):
        return False
    if not verify(first, second, timeout_seconds=None, raise_on_error=True):
        return False
    # math-verify rounds to six places, so to it all very small numbers are equal.
    are_numbers = all(getattr(side, "is_number", False) for side in (first, second))
    if are_numbers and "%" not in known + given and first.is_finite and second.is_finite:
        a, b = (side.doit().evalf(30) for side in (first, second))
        return bool(abs(a - b) <= RELATIVE_TOLERANCE * abs(a))
    return True


def _parse(formula: str) -> Any:
    """Only as LaTeX: math-verify's other reader uses `eval`. Its units would turn `2c` into 2."""
    from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse

    cleaning = LatexNormalizationConfig(
        basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="all"
    )
    parsed = parse(
        f"$${formula}$$",
        [LatexExtractionConfig(normalization_config=cleaning)],
        fallback_mode="no_fallback",
        extraction_mode="first_match",
        parsing_timeout=None,
    )
    return parsed[0] if parsed else None


def _differ_in_notation(known: str, given: str) -> bool:
    """math-verify takes `(1, 2)` for `{1, 2}`, and ignores the base in `52_8`."""
    for notation in (r"\A\\?([(\[{]).*,.*([)\]}])\Z", r"\d_\{?(\d+)"):
        first, second = re.findall(notation, known), re.findall(notation, given)
        if first and second and first != second and "cup" not in known + given:
            return True
    return False


if __name__ == "__main__":
    serve()
