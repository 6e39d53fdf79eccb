import pytest

from refgraft.runs.commands import is_same_command

COMMAND = "refgraft check --adapter a --adapter b --elicit always --test 20 --fit 8 --out 'x y'"


@pytest.mark.parametrize(
    ("flags", "is_same"),
    [
        ("--adapter a --adapter b --fit 8 --test 20 --elicit always", True),
        ("--adapter a --adapter b --elicit always --test 8 --fit 20", False),
        ("--adapter b --adapter a --elicit always --test 20 --fit 8", False),
    ],
)
def test_only_the_order_of_different_flags_is_free(flags, is_same):
    assert is_same_command(COMMAND, f"refgraft check {flags} --out 'x y'") == is_same
