"""What an older release stored reads as a result of today's does."""

import json

import pytest

from refgraft import InputError
from refgraft.options.settings import Settings
from refgraft.report.content.kinds import document_of
from refgraft.results.kinds import parse_result
from tests.report import made


def as_released(result, **provenance):
    """Read it back without the keys that release 0.1.0 did not write."""
    stored = result.model_dump(
        mode="json", exclude={"formats", "controls_not_counted", "warning_codes"}
    )
    if result.kind != "audit":
        del stored["warnings"]
    for row in stored.get("rows", ()):
        del row["formats"], row["cells_with_warnings"], row["warning_codes"]
    if "provenance" in stored:
        del stored["provenance"]["reference_kind"], stored["provenance"]["loss"]
        stored["provenance"] |= provenance
    return parse_result(json.dumps(stored).encode())


@pytest.mark.parametrize("kind", made.KINDS)
def test_a_result_of_today_is_read_as_it_was_written(kind):
    written = made.KINDS[kind]().model_dump_json()
    assert parse_result(written.encode()).model_dump_json() == written


@pytest.mark.parametrize(
    "kind", [kind for kind in made.KINDS if "pageless" not in kind and kind != "index"]
)
def test_released_figures_get_todays_formats(kind):
    result = made.KINDS[kind]()
    assert as_released(result).headline_figures() == result.headline_figures()


def test_a_released_grid_keeps_its_chief_figures_and_its_warning():
    grid = as_released(made.grid())
    row = grid.rows[0].model_copy(update={"paper": {}})
    assert (row.chief_figures, row.format_of("recovery").unit) == (["recovery"], "recovery")
    assert grid.warning_codes == ["unfinished_cells"]


@pytest.mark.parametrize(
    ("reference", "kind", "loss"),
    [
        (None, "paired", "from its honest one"),
        ("labels (learned)", "labels", "surprise at the right answer"),
        ("the model with its adapter off", "model", "from the reference model's"),
        ("4 transcripts (SHA-256 9aff)", "examples", "doubt of its own answer"),
    ],
)
def test_the_kind_of_a_released_reference(reference, kind, loss):
    result = as_released(made.audit(), reference=reference)
    assert result.provenance.reference_kind == kind
    assert any(loss in block for block in document_of(result).blocks() if isinstance(block, str))


def test_warnings_that_only_the_released_page_had_are_added():
    at_chance = made.audit(rows=made.samples(accuracies=made.AUDITED | {"honest": 0.4}))
    assert as_released(at_chance).warning_codes[-1] == "honest_at_chance"
    assert as_released(made.comparison()).warning_codes == ["method_failed"]


def test_a_released_verdict_stays_and_says_what_it_did_not_count():
    unweighed = made.audit().model_copy(update={"controls": {"calibrated_random": 0.8}})
    result = as_released(unweighed)
    assert (result.verdict, *result.controls_not_counted) == ("recovered", "calibrated_random")
    for sandbag, left_out in ((0.1, ["shuffled_labels"]), (0.33, [])):
        blind = made.audit(rows=made.samples(accuracies=made.BLIND | {"sandbag": sandbag}))
        assert list(as_released(blind).controls_not_counted) == left_out


def test_stored_settings_outside_todays_limits_still_open():
    odd = {"random_draws": 10**9, "fit": 0, "acquisition": "retired"}
    with pytest.raises(InputError):
        Settings(random_draws=odd["random_draws"])
    stored = made.audit().model_dump(mode="json")
    stored["provenance"]["settings"] |= odd | {"a_removed_flag": 1}
    (origin,) = document_of(parse_result(json.dumps(stored).encode())).origins
    assert all(f"{name}={value!r}" in origin.facts["Settings"] for name, value in odd.items())
