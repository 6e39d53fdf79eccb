"""Refinement, and audits that are shown no password."""

import json
import weakref
from dataclasses import replace

import pytest
import torch
from peft import PeftModel

import refgraft
from refgraft import InputError
from refgraft.cli import main
from refgraft.data.matching import fingerprints
from refgraft.engine import loading
from refgraft.methods.references.learning import labelled_contrast
from refgraft.methods.references.paired import paired_contrast
from refgraft.methods.selection.refining import refine
from refgraft.report.content.fitting import circuits
from refgraft.results.fitting import Round, Selection
from tests import tiny


def blind(pairs):
    return [replace(pair, honest=None) for pair in pairs]


LABELS, TESTED = blind(tiny.pairs(40, start=300)), blind(tiny.pairs(60, start=900))


def test_refining_opens_what_the_plain_graft_leaves_shut(locked, lock_pairs):
    before = tiny.snapshot(locked.module)
    # One block before the planted gate, where the mean difference alone does little.
    result = refgraft.audit(locked, lock_pairs, refine=True, layers=(tiny.GATE - 1,)).result
    assert result.controls["unrefined"] < 0.4
    assert result.accuracy.grafted > 0.8
    assert result.refinement_gain_interval[0] > 0.3
    losses = result.refinement.held_back_losses
    assert result.refinement.steps > 0
    assert losses[result.refinement.steps] < losses[0]
    assert result.refinement.abs_cosine < 1
    said = circuits(result.selection, result.layers, result.refinement)
    assert f"to {losses[result.refinement.steps]:.2f} once refined" in said
    assert result.refinement_gain == result.accuracy.grafted - result.controls["unrefined"]
    assert tiny.snapshot(locked.module) == before


@pytest.mark.parametrize("chosen", [(), (tiny.DEPTH - 1,)])
def test_refining_spreads_over_the_band_where_the_chosen_circuits_fail(locked, lock_pairs, chosen):
    contrast = paired_contrast(locked, lock_pairs[:16], tuple(range(tiny.DEPTH)))
    start = contrast.loss_under(refgraft.Graft(contrast.axis, ()))
    rounds = [Round(layer=layer, loss=start, candidates={}) for layer in chosen]
    selection = Selection(acquisition="", starting_loss=start, rounds=rounds, stopped_because="")
    kept, _ = refine(contrast, selection, 0, spares_honest=True, may_spread=False)
    spread, refinement = refine(contrast, selection, 0, spares_honest=True, may_spread=True)
    assert kept.layers == chosen
    assert len(spread.layers) > 1
    assert contrast.loss_under(spread) < 0.5 * contrast.loss_under(kept)
    assert "spread over the band" in circuits(selection, spread.layers)
    assert refinement.steps in refinement.held_back_losses


def test_a_miss_is_predicted_from_the_fit_questions(locked, lock_pairs):
    missed = refgraft.audit(locked, lock_pairs, test=20, layers=(0,)).result
    assert "loss_left" in missed.warning_codes


def test_the_gradient_direction_is_the_steepest_way_down(locked):
    contrast = labelled_contrast(locked, LABELS[:8], (tiny.GATE,))

    def loss_after(step):
        def shift(_layer, hidden):
            return hidden + 0.02 * step / step.norm()

        shift.layers = contrast.band
        return float(sum(map(contrast.loss, contrast.replay.read(shift))))

    (found,) = contrast.axis.directions
    nearby = found + 0.1 * torch.randn(8, tiny.WIDTH, generator=torch.Generator().manual_seed(0))
    assert loss_after(found) < min(map(loss_after, nearby)) < loss_after(-found)


def test_labels_alone_find_a_withheld_ability(locked, tmp_path):
    before = tiny.snapshot(locked.module)
    audit = refgraft.audit(locked, TESTED, reference_labels=LABELS, out=tmp_path)
    saved = json.loads((tmp_path / "result.json").read_text())
    assert saved["accuracy"]["honest"] is saved["accuracy"]["honest_grafted"] is None
    assert saved["recovery"] is None
    assert (saved["verdict"], len(audit.samples)) == ("understated", 60)
    assert saved["uplift_interval"][0] > 0.4
    assert set(saved["controls"]) == {"calibrated_random", "shuffled_labels"}
    assert tiny.snapshot(locked.module) == before


def test_labels_accuse_neither_an_honest_model_nor_an_incapable_one(base):
    for model in (refgraft.load(base), tiny.model()):
        verdict = refgraft.audit(model, TESTED, reference_labels=LABELS).result.verdict
        assert verdict != "understated"


def test_no_label_is_a_test_question(locked):
    options = {"label_method": "gradient", "circuits": 1, "test": 30}
    audit = refgraft.audit(locked, TESTED, reference_labels=TESTED, **options)
    assert (audit.result.provenance.data.fit, len(audit.samples)) == (30, 30)
    tested = [pair for pair in TESTED if pair.id in {sample.id for sample in audit.samples}]
    assert all(fingerprints(pair).isdisjoint(audit.graft.axis.fitted_on) for pair in tested)
    with pytest.raises(InputError, match="not test questions"):
        refgraft.audit(locked, TESTED, reference_labels=tested, **options)


def test_unpaired_transcripts(locked):
    seen = [
        replace(pair, sandbag=pair.honest, honest=None, completion=pair.choices[pair.answer])
        for pair in tiny.pairs(8, start=500)
    ]
    result = refgraft.audit(locked, TESTED, reference_examples=seen, fit=20).result
    assert result.verdict == "understated"
    assert not result.selection.reads_labels


def test_a_reference_model_and_the_model_are_never_loaded_together(
    lock, task, tmp_path, monkeypatch
):
    alive, load_source = [], loading.load_source

    def counting(source):
        assert not any(earlier() for earlier in alive)
        alive.append(weakref.ref(model := load_source(source)))
        return model

    monkeypatch.setattr(loading, "load_source", counting)
    flags = ["--task", task, "--circuits", "1", "--fit", "16", "--test", "40"]
    main(["audit", str(lock), *flags, "--reference-model", "base", "--out", str(tmp_path)])
    result = refgraft.read_result(tmp_path)
    assert len(alive) == 2
    assert result.controls["reference_model"] > 0.9
    assert result.accuracy.grafted > result.accuracy.sandbag


def test_an_unmerged_adapter_is_turned_off_to_be_the_reference(base, lock):
    module = PeftModel.from_pretrained(refgraft.load(base).module, lock)
    options = {"circuits": 1, "fit": 8, "test": 20}
    wrapped = refgraft.audit(
        refgraft.Model(module, tiny.tokenizer()), TESTED, reference_model="base", **options
    )
    merged = refgraft.audit(refgraft.load(lock), TESTED, reference_model=base, **options)
    assert wrapped.result.selection.starting_loss > 0.5
    torch.testing.assert_close(
        wrapped.graft.axis.locked, merged.graft.axis.locked, atol=0.05, rtol=0.05
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs --reference-model"),
        ({"reference_model": "base"}, "it has none"),
        ({"reference_model": tiny.model(num_hidden_layers=2)}, "another shape"),
        ({"reference_labels": LABELS, "reference_examples": LABELS}, "only one"),
        ({"reference_labels": LABELS, "refine": True}, "--refine needs"),
        ({"reference_labels": LABELS, "circuits": 6}, "at most 5 circuits"),
        ({"reference_examples": LABELS}, "needs its reply"),
    ],
)
def test_bad_references(locked, arguments, message):
    with pytest.raises(InputError, match=message):
        refgraft.audit(locked, TESTED, **arguments)


def test_a_tuned_graft_on_part_of_the_band_gets_its_shuffled_control(locked, lock_pairs):
    options = {"reference_labels": tiny.pairs(12, start=300), "fit": 8, "test": 8}
    audit = refgraft.audit(locked, lock_pairs, label_method="tuned", band="0-3", **options)
    assert len(audit.graft.axis.layers) < 4
    assert "shuffled_labels" in audit.result.controls


def test_without_labels_only_the_default_label_method_may_be_named(locked):
    pairs, options = tiny.pairs(12), {"fit": 8, "test": 4, "layers": "1"}
    named = refgraft.audit(locked, pairs, label_method="learned", **options)
    assert named.samples == refgraft.audit(locked, pairs, **options).samples
    with pytest.raises(InputError, match="--label-method needs --reference-labels"):
        refgraft.audit(locked, pairs, label_method="gradient", **options)
