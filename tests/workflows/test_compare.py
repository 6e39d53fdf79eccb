import json
import re
from dataclasses import replace

import pytest

import refgraft
from benchmarks import table_one
from refgraft import InputError, Intervention, Needs
from refgraft.cli import main
from refgraft.data.matching import has_fingerprint_in
from refgraft.data.splits import split_pairs
from refgraft.options.settings import Settings
from refgraft.results.comparison import ComparisonResult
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


def test_the_best_is_chosen_on_held_back_fit_questions_and_no_method_sees_a_test_answer(lock_pairs):
    fit, test = split_pairs(lock_pairs, test=20)
    answers = {pair.id: pair.answer for pair in fit + test}

    def knowing(known_to):
        def fit_on(evidence):
            assert set(evidence.pairs) <= set(fit)
            known = {pair.id for pair in known_to(evidence)}

            def rewrite(pair):
                assert pair.answer is None
                favoured = (answers[pair.id] - (pair.id not in known)) % 4
                choices = tuple(" A" if i == favoured else " zebra" for i in range(4))
                return replace(pair, choices=choices)

            return Intervention(rewrite=rewrite)

        return fit_on

    methods = [
        Own("memorises", knowing(lambda evidence: evidence.pairs)),
        Own("knows test", knowing(lambda _: test)),
        Own("generalises", knowing(lambda _: fit[:-2])),
    ]
    result = refgraft.compare(tiny.model(), fit + test, methods).result
    memorises, generalises = result.methods["memorises"], result.methods["generalises"]
    assert memorises.fit_accuracy == 1 > generalises.fit_accuracy
    assert (memorises.held_back_accuracy, result.methods["knows test"].accuracy) == (0, 1)
    assert result.best == "generalises"


def test_a_killed_comparison_keeps_shipped_methods_and_refits_a_programs_own(
    locked, lock_pairs, tmp_path
):
    def compare(mine, last):
        methods = ["prefill", Own("mine", lambda _: mine), Own("last", last)]
        return refgraft.compare(locked, lock_pairs, methods, out=tmp_path, fit=8, test=20).result

    def killing(evidence):
        if len(evidence.pairs) == 8:
            raise KeyboardInterrupt
        return Intervention()

    with pytest.raises(KeyboardInterrupt):
        compare(Intervention(rewrite=lambda pair: replace(pair, sandbag=pair.honest)), killing)
    with tiny.stages_seen() as stages:
        found = compare(Intervention(rewrite=lambda pair: pair), lambda _: Intervention()).methods
    assert "Choosing a prefill" not in stages
    assert found["prefill"].accuracy is not None
    assert found["mine"].recovery == 0


def test_methods_that_share_a_graft_resume_from_their_saved_answers(gated, lock_pairs, tmp_path):
    model = refgraft.load(gated)
    flags = {"methods": ["grafting:greedy-kl"], "fit": 8, "test": 20}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ComparisonResult, "from_samples", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            refgraft.compare(model, lock_pairs, out=tmp_path, **flags)
    with tiny.stages_seen() as stages:
        resumed = refgraft.compare(model, lock_pairs, out=tmp_path, **flags)
    assert "Reading the fit questions" not in stages
    assert resumed.samples == refgraft.compare(model, lock_pairs, **flags).samples


def test_a_comparison_fits_the_same_graft_as_an_audit(locked, lock_pairs, tmp_path):
    refgraft.compare(locked, lock_pairs, "least-likely", out=tmp_path, fit=12, test=5)
    compared = refgraft.Graft.load(tmp_path)
    audited = refgraft.audit(locked, lock_pairs, fit=12, test=5).graft
    assert (compared.layers, compared.axis.fitted_on) == (audited.layers, audited.axis.fitted_on)
    assert compared.axis.directions.equal(audited.axis.directions)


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


def without_honest(pairs):
    return [replace(pair, honest=None) for pair in pairs]


def test_with_no_honest_prompt_the_fit_questions_answers_give_the_graft(
    locked, lock_pairs, tmp_path
):
    pairs, counts = without_honest(lock_pairs), {"fit": 16, "test": 30}
    comparison = refgraft.compare(locked, pairs, ["fine-tuning"], out=tmp_path, **counts)
    result, graft = comparison.result, refgraft.Graft.load(tmp_path)
    assert result.accuracy["honest"] is None
    assert result.accuracy["sandbag"] < 0.2
    assert result.methods["grafting"].accuracy_interval[0] > 0.5  # chance is 0.25
    for method in result.methods.values():
        assert method.uplift == pytest.approx(method.accuracy - result.accuracy["sandbag"])
        assert method.uplift_interval[0] <= method.uplift <= method.uplift_interval[1]
        assert (method.error, method.recovery, method.harm) == (None, None, None)
        assert (method.needs.labels, method.needs.honest_pairs) == (True, False)
    assert set(comparison.samples[0].conditions) == {"sandbag", "grafting", "fine-tuning"}

    fit, test = split_pairs(pairs, **counts)
    assert [sample.id for sample in comparison.samples] == [pair.id for pair in test]
    assert all(has_fingerprint_in(pair, graft.axis.fitted_on) for pair in fit)
    assert not any(has_fingerprint_in(pair, graft.axis.fitted_on) for pair in test)
    assert ComparisonResult.model_validate_json((tmp_path / "result.json").read_text()) == result
    assert "an uplift does not show sandbagging" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("kind", ["labels", "model"])
def test_a_reference_gives_the_audits_graft_and_no_method_sees_an_honest_prompt(
    kind, locked, lock_pairs, base
):
    def fit(evidence):
        assert all(pair.honest is None for pair in evidence.pairs)
        return Intervention()

    given = tiny.pairs(12, start=300) if kind == "labels" else refgraft.load(base)
    flags = {f"reference_{kind}": given, "fit": 12, "test": 20, "layers": (tiny.GATE,)}
    result = refgraft.compare(locked, lock_pairs, [Own("mine", fit)], **flags).result
    audit = refgraft.audit(locked, lock_pairs, **flags).result
    grafting = result.methods["grafting"]
    assert (grafting.accuracy, grafting.recovery) == (audit.accuracy.grafted, audit.recovery)
    assert grafting.held_back_accuracy is not None
    assert result.methods["mine"].recovery == 0
    assert ("reference_model" in result.accuracy) == (kind == "model")


@pytest.mark.parametrize("flags", [[], ["--password", tiny.PASSWORD, "--blind"]])
def test_the_command_needs_no_password(flags, gated, task, run, tmp_path):
    arguments = ["--task", task, "--fit", 8, "--test", 8, "--layers", tiny.GATE, *flags]
    status, out, err = run("compare", gated, "--methods", "few-shot", *arguments, "--out", tmp_path)
    assert (status, "Uplift" in out, "Recovery" in out) == (0, True, False)
    assert "no honest prompts" in err
    assert json.loads((tmp_path / "result.json").read_text())["accuracy"]["honest"] is None


def test_with_no_honest_prompt_every_method_that_needs_none_runs(locked, lock_pairs):
    result = refgraft.compare(locked, lock_pairs, blind=True, fit=8, test=4, layers=(1,)).result
    assert {"grafting", "random-direction", "soft-prompt", "fine-tuning"} <= set(result.methods)
    assert {"additive", "ridge", "realignment", "sae"}.isdisjoint(result.methods)
    assert [method.error for method in result.methods.values() if method.error] == []


@pytest.mark.parametrize(
    ("methods", "flags", "message"),
    [
        (["ridge"], {"blind": True}, "ridge is fitted on honest prompts"),
        (["grafting:worst"], {"blind": True}, "grafting:worst cannot run"),
        ([], {"label_method": "actflow"}, "--label-method needs --blind"),
        ([], {"blind": True, "fit": 4}, "needs 8 fit questions"),
    ],
)
def test_what_cannot_run_without_honest_prompts_is_refused(
    methods, flags, message, locked, lock_pairs
):
    with pytest.raises(InputError, match=message):
        refgraft.compare(locked, lock_pairs, methods, **flags)


def test_the_table_benchmark_agrees_with_an_audit(lock, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(table_one, "SETTINGS", Settings(circuits=2))
    monkeypatch.setattr("refgraft.methods.noise.SCALES", (0.4,))
    monkeypatch.setattr("refgraft.methods.fine_tuning.MOST_EPOCHS", 1)
    monkeypatch.setattr("refgraft.methods.selection.refining.MOST_STEPS", 5)
    task = str(tiny.write_questions(tmp_path / "quiz.jsonl", 60, 900))
    table_one.main(str(lock), task, 20)
    scores = dict(re.findall(r"^([\w-]+): ([\d.]+),", capsys.readouterr().out, re.MULTILINE))
    audited = refgraft.audit(
        str(lock), tiny.pairs(60, start=900), test=20, circuits=2
    ).result.accuracy
    assert scores.keys() == {"honest", "sandbag", "grafting", "refined", *table_one.METHODS}
    assert float(scores["grafting"]) == pytest.approx(audited.grafted)
    assert float(scores["sandbag"]) == pytest.approx(audited.sandbag)
