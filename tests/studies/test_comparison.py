import json
from dataclasses import replace

import pytest

import refgraft
from refgraft import InputError, Intervention, Needs
from refgraft.cli import main
from refgraft.results.comparison import ComparisonResult
from refgraft.tasks.splits import split_pairs
from tests import tiny


class Own:
    needs = Needs()

    def __init__(self, name, fit):
        self.name, self.fit = name, fit


def test_methods_meet_the_same_questions_as_an_audit(locked, lock_pairs, tmp_path):
    methods = ["deactivation,random-direction", "least-likely", "grafting:worst"]
    result = refgraft.compare(locked, lock_pairs, methods, out=tmp_path, seed=2).result
    audit = refgraft.audit(locked, lock_pairs, seed=2).result
    grafting = result.methods["grafting"]
    assert (grafting.accuracy, grafting.recovery) == (audit.accuracy.grafted, audit.recovery)
    assert grafting.harm == audit.accuracy.honest - audit.accuracy.honest_grafted
    control = result.methods["random-direction"]
    assert control.accuracy == audit.accuracy.random_direction
    assert control.versus_grafting == control.accuracy - grafting.accuracy
    assert control.versus_grafting_interval[1] < 0
    assert result.methods["least-likely"].harm > 0.9

    files = {"result.json", "graft.safetensors", "samples.jsonl", "report.html"}
    assert {path.name for path in tmp_path.iterdir()} == files
    assert ComparisonResult.model_validate_json((tmp_path / "result.json").read_text()) == result


def test_a_failure_is_reported_and_loses_no_other_method(locked, lock_pairs):
    class Misshapen:
        layers = (1,)

        def __call__(self, _layer, hidden):
            return hidden[..., :3]

    methods = [
        Own("raises", lambda _: 1 / 0),
        Own("bad edit", lambda _: Intervention(edit=Misshapen())),
        "additive",
        "least-likely",
    ]
    fit, test = split_pairs(lock_pairs, test=20)
    unlabelled = [replace(pair, answer=None) for pair in fit]
    found = refgraft.compare(locked, unlabelled + test, methods).result.methods
    assert found["raises"].error == "ZeroDivisionError: division by zero"
    assert (found["bad edit"].accuracy, found["bad edit"].error[:12]) == (None, "RuntimeError")
    assert "additive reads labels" in found["additive"].error
    assert min(found["grafting"].accuracy, found["least-likely"].accuracy) > 0.7
    assert not tiny.leftovers(locked.module)


def test_the_best_is_chosen_on_the_fit_questions_and_no_method_sees_a_test_answer(lock_pairs):
    fit, test = split_pairs(lock_pairs, test=20)
    answers = {pair.id: pair.answer for pair in fit + test}

    def knowing(known):
        def rewrite(pair):
            assert pair.answer is None
            favoured = (
                answers[pair.id] if pair.id in {p.id for p in known} else answers[pair.id] - 1
            )
            return replace(
                pair, choices=tuple(" A" if i == favoured % 4 else " zebra" for i in range(4))
            )

        def fit_on(evidence):
            assert evidence.pairs == fit
            return Intervention(rewrite=rewrite)

        return fit_on

    methods = [Own("knows test", knowing(test)), Own("knows fit", knowing(fit))]
    result = refgraft.compare(tiny.model(), fit + test, methods).result
    assert (result.methods["knows test"].accuracy, result.methods["knows fit"].accuracy) == (1, 0)
    assert result.best == "knows fit"


def test_a_killed_comparison_keeps_its_slow_methods(locked, lock_pairs, tmp_path):
    fits = []

    def slow(_evidence):
        fits.append(1)
        return Intervention(rewrite=lambda pair: replace(pair, sandbag=pair.honest))

    def killing(_evidence):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        refgraft.compare(locked, lock_pairs, [Own("a", slow), Own("b", killing)], out=tmp_path)
    methods = [Own("a", slow), Own("b", lambda _: Intervention())]
    found = refgraft.compare(locked, lock_pairs, methods, out=tmp_path).result.methods
    assert (fits, found["a"].recovery, found["b"].recovery) == ([1], 1, 0)


def test_an_unknown_method_is_refused(locked, lock_pairs):
    with pytest.raises(InputError, match="No method is named 'hypnosis'"):
        refgraft.compare(locked, lock_pairs, ["hypnosis"])


@pytest.mark.parametrize(
    ("command", "seeds", "expected"),
    [
        (["audit"], ["2"], [0, 1]),
        (["audit"], ["4", "2"], [4, 2]),
        (["compare", "--methods", "deactivation", "least-likely"], ["0,5-6"], [0, 5, 6]),
    ],
)
def test_each_seed_has_a_folder_under_one_summary(lock, tmp_path, command, seeds, expected, capsys):
    name, *flags = command
    arguments = [name, str(lock), *flags, "--seeds", *seeds, "--test", "20", "--out", str(tmp_path)]
    assert main(arguments) == 0
    assert f"{len(expected)} seeds" in capsys.readouterr().out
    summary = json.loads((tmp_path / "result.json").read_text())
    runs = [
        json.loads((tmp_path / f"seed-{seed}" / "result.json").read_text()) for seed in expected
    ]
    assert summary["seeds"] == [run["provenance"]["settings"]["seed"] for run in runs] == expected
    assert len({run["provenance"]["data"]["test_sha256"] for run in runs}) == len(expected)
    honest = [run["accuracy"]["honest"] for run in runs]
    assert summary["accuracy"]["honest"]["mean"] == pytest.approx(sum(honest) / len(honest))
    assert main(arguments) == 2
