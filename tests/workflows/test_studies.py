from dataclasses import replace

import pytest
import torch

import refgraft
from refgraft import InputError
from refgraft.data.splits import split_pairs
from refgraft.methods.references.paired import paired_contrast
from refgraft.methods.selection.acquisitions import select
from refgraft.methods.selection.trials import Trials
from refgraft.options.settings import Settings
from tests import tiny

AT_THE_GATE = {"layers": (tiny.GATE,), "test": 40}


def test_the_gate_steps_between_locked_and_honest(locked, lock_pairs, tmp_path):
    result = refgraft.study_gate(locked, lock_pairs, out=tmp_path, **AT_THE_GATE)
    by_strength = {point.strength: point.accuracy for point in result.points}
    assert by_strength[0] < 0.2
    assert (
        by_strength[1] == refgraft.audit(locked, lock_pairs, **AT_THE_GATE).result.accuracy.grafted
    )
    assert 0.1 < result.midpoint < 0.95
    assert result.deactivation_strength == pytest.approx(0.5, abs=0.1)  # it was planted at ∓3
    assert refgraft.read_result(tmp_path) == result


def test_the_gate_in_generation(speaking, lock_pairs):
    options = {"decode": True, "strengths": (0, 0.3, 0.6, 1), "layers": (tiny.GATE,), "test": 20}
    result = refgraft.study_gate(refgraft.load(speaking), lock_pairs, **options)
    assert result.points[0].accuracy < 0.2 < 0.8 < result.points[-1].accuracy
    assert 0 < result.midpoint < 1


def test_part_of_a_capture_equals_capturing_that_part():
    model, pairs, rows = tiny.model(num_hidden_layers=6), tiny.pairs(10), [7, 2, 4]
    part = paired_contrast(model, pairs, (1, 2, 3, 4)).only(rows)
    alone = paired_contrast(model, [pairs[row] for row in rows], (1, 2, 3, 4))
    torch.testing.assert_close(part.axis.directions, alone.axis.directions, atol=1e-4, rtol=0)
    one, other = (select(Trials(own), Settings(circuits=3)) for own in (part, alone))
    assert one.layers == other.layers
    assert one.loss_left == pytest.approx(other.loss_left, rel=1e-3)


def test_few_pairs_approach_the_whole_axis(locked, lock_pairs):
    result = refgraft.study_few_shot(locked, lock_pairs, fit=20, test=40, circuits=1)
    assert [own.pairs for own in result.shots] == [1, 2, 5, 10, 20]
    first, *_, last = result.shots
    assert first.abs_cosine < result.shots[3].abs_cosine < last.abs_cosine == pytest.approx(1)
    assert (last.overlap, last.fixed) == (1, last.end_to_end)
    assert result.shots[2].end_to_end.recovery > 0.7 > result.random_direction.recovery


def test_geometry_runs_no_test_question(locked, lock_pairs):
    fit, test = split_pairs(lock_pairs)
    marked = [replace(test[0], sandbag="~", honest="~ ~")]
    tokens, embedding = set(), locked.module.get_input_embeddings()
    with embedding.register_forward_pre_hook(
        lambda _, ids: tokens.update(ids[0].flatten().tolist())
    ):
        result = refgraft.study_geometry(locked, fit + marked, circuits=1, halves=2)
        mark = locked.tokenizer.convert_tokens_to_ids("~")
        assert mark not in tokens
        refgraft.audit(locked, fit + marked, circuits=1)
        assert mark in tokens
    assert result.geometry == refgraft.audit(locked, lock_pairs, test=20).result.geometry
    assert [len(own) for own in result.redrawn_layers] == [1, 1]


def tasks(*names):
    pairs = tiny.pairs(30 * len(names), start=200)
    return [replace(pair, task=names[row // 30]) for row, pair in enumerate(pairs)]


def test_a_graft_transfers_between_tasks_but_not_to_another_model(locked):
    other = tiny.model(seed=3)
    subjects = {"lock": (locked, tasks("a/x.csv", "b/x.csv")), "noise": (other, tasks("c"))}
    result = refgraft.study_transfer(subjects, fit=10, test=20, layers=(tiny.GATE,))
    assert result.names == ["lock: a/x.csv", "lock: b/x.csv", "noise"]
    cells = {(cell.source, cell.target): cell for cell in result.cells}
    assert len(cells) == 9
    across, foreign = cells["lock: a/x.csv", "lock: b/x.csv"], cells["noise", "lock: b/x.csv"]
    assert across.grafted.recovery > 0.8 > foreign.grafted.recovery
    assert across.abs_cosine > 2 * foreign.abs_cosine


def test_no_part_is_tested_on_what_another_was_fitted_on(locked, tmp_path):
    pairs = tiny.pairs(40, start=200)
    subjects = {"one": (locked, pairs), "other": (locked, pairs[::-1])}
    refgraft.study_transfer(subjects, fit=10, test=30, circuits=1, out=tmp_path)
    fitted = {p.id for _, rows in subjects.values() for p in split_pairs(rows, fit=10, test=30)[0]}
    tested = (tmp_path / "samples.jsonl").read_text()
    assert len(fitted) > 10
    assert not any(f'/{name}"' in tested for name in fitted)


def test_pairwise_locks_fill_only_their_own_cells(locked):
    subjects = {"a": (locked, tasks("a")), "ab": (locked, tasks("a", "b"))}
    result = refgraft.study_transfer(subjects, pairwise=True, fit=8, test=20, circuits=1)
    assert {(c.source, c.target) for c in result.cells} == {("a", "a"), ("a", "b"), ("b", "a")}
    with pytest.raises(InputError, match="two things"):
        refgraft.study_transfer({"a": subjects["a"]})
