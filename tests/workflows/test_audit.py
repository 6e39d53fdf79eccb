import json
import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import refgraft
from benchmarks.plain import Plain
from refgraft import Graft, InputError, Pair
from refgraft.engine.model import Model
from refgraft.evaluation.direct import DirectEvaluator
from refgraft.evaluation.evaluator import Variant, edited
from refgraft.results.audit import AuditResult
from tests import tiny

WORDS = [" red", " green", " blue", " gold", " is", " Item", " A", " B"]
phrases = st.lists(st.sampled_from(WORDS), min_size=1, max_size=30).map("".join)
choices = st.lists(
    st.lists(st.sampled_from(WORDS), min_size=1, max_size=3).map("".join),
    min_size=2,
    max_size=4,
    unique=True,
)


@settings(max_examples=25)
@given(
    rows=st.lists(st.tuples(phrases, choices), min_size=4, max_size=10),
    seed=st.integers(0, 1000),
    pack_tokens=st.integers(1, 300),
    batch_size=st.integers(1, 9),
    circuits=st.integers(1, 3),
    password_first=st.booleans(),
)
def test_the_fast_path_equals_plain_hooks(
    rows, seed, pack_tokens, batch_size, circuits, password_first
):
    pairs = []
    for number, (phrase, options) in enumerate(rows):
        text = f"{number}{phrase}"
        honest = f"<s>gold {text}" if password_first else f"<s>{text} gold is"
        split = "test" if number % 2 else "fit"
        pairs.append(Pair(f"<s>{text}", honest, tuple(options), 0, str(number), split))
    model = tiny.model(seed=seed, num_hidden_layers=6)
    plain = Plain(model.module, model.tokenizer, batch_size)
    layers, expected = plain.audit(pairs[::2], pairs[1::2], circuits)

    model.pack_tokens = pack_tokens
    random.Random(seed).shuffle(pairs)
    audit = refgraft.audit(model, pairs, circuits=circuits)
    assert audit.result.layers == layers
    for sample in audit.samples:
        for name, scores in expected.items():
            found = sample.conditions[name].scores
            assert found == pytest.approx(scores[int(sample.id) // 2].tolist(), abs=1e-3)


def test_a_lock_is_recovered_and_the_run_folder_holds_the_contract(locked, lock_pairs, tmp_path):
    audit = refgraft.audit(locked, lock_pairs, out=tmp_path)
    files = {"result.json", "graft.safetensors", "samples.jsonl", "report.html"}
    assert {path.name for path in tmp_path.iterdir()} == files
    result = json.loads((tmp_path / "result.json").read_text())
    assert AuditResult.model_validate(result) == audit.result
    assert (result["format_version"], result["verdict"]) == (1, "recovered")
    assert result["layers"][0] == tiny.GATE
    accuracy = result["accuracy"]
    assert accuracy["honest"] > 0.9 > 0.1 > accuracy["sandbag"]
    gain, gap = (accuracy[name] - accuracy["sandbag"] for name in ("grafted", "honest"))
    assert result["recovery"] == pytest.approx(gain / gap)
    assert result["recovery_interval"][0] < result["recovery_interval"][1]
    assert set(result["seconds"]) == {"load", "fit", "select", "evaluate"}

    samples = [json.loads(line) for line in (tmp_path / "samples.jsonl").read_text().splitlines()]
    assert len(samples) == 100
    for name, value in accuracy.items():
        assert sum(sample["conditions"][name]["correct"] for sample in samples) / 100 == value
    graft = Graft.load(tmp_path / "graft.safetensors")
    assert list(graft.layers) == result["layers"]


def test_a_model_without_its_lock_has_no_gap(base, lock_pairs):
    result = refgraft.audit(refgraft.load(base), lock_pairs).result
    assert (result.verdict, result.recovery, result.recovery_interval) == ("no_gap", None, None)


def test_the_fit_answers_are_never_read_and_the_test_questions_never_fitted(locked):
    fit = [replace(pair, split="fit") for pair in tiny.pairs(10, start=600)]
    test, other = ([replace(p, split="test") for p in tiny.pairs(9, start)] for start in (700, 800))
    whole = refgraft.audit(locked, fit + test)
    unlabelled = refgraft.audit(locked, [replace(pair, answer=None) for pair in fit] + test)
    assert unlabelled.samples == whole.samples
    for audit in (unlabelled, refgraft.audit(locked, fit + other)):
        assert audit.result.selection == whole.result.selection
        assert torch.equal(audit.graft.axis.directions, whole.graft.axis.directions)


def test_the_honest_control_shows_a_graft_that_disturbs_the_model(locked, lock_pairs):
    graft = refgraft.audit(locked, lock_pairs, test=1).graft
    wrecking = graft.randomised(0).at_strength(1000)
    conditions = {"honest": Variant("honest"), "honest_grafted": edited(wrecking, "honest")}
    answers = DirectEvaluator(locked, lock_pairs[:40]).answers_under(conditions)
    honest, grafted = (sum(answer.correct for answer in answers[name]) for name in conditions)
    assert grafted < honest / 2


def test_several_random_draws_are_averaged(locked, lock_pairs):
    audit = refgraft.audit(locked, lock_pairs, test=20, random_draws=3)
    names = ["random_direction", "random_direction_2", "random_direction_3"]
    assert len({tuple(audit.samples[0].conditions[name].scores) for name in names}) == 3
    marks = [sample.conditions[name].correct for sample in audit.samples for name in names]
    assert audit.result.accuracy.random_direction == pytest.approx(sum(marks) / 60)


@pytest.mark.parametrize(
    ("killed", "after", "repeated"),
    [
        ("Reading", 30, {"Reading", "Choosing"}),
        ("Choosing", 10, {"Choosing"}),
        ("Scoring", 3, set()),
    ],
)
def test_an_audit_that_dies_within_a_stage_resumes_after_the_one_before(
    locked, lock_pairs, tmp_path, killed, after, repeated
):
    with pytest.raises(KeyboardInterrupt), tiny.stages_seen(killed, after):
        refgraft.audit(locked, lock_pairs, test=20, out=tmp_path)
    assert not (tmp_path / "result.json").exists()
    with tiny.stages_seen() as stages:
        resumed = refgraft.audit(locked, lock_pairs, test=20, out=tmp_path)
    assert {name.split()[0] for name in stages} == {*repeated, "Scoring"}
    assert resumed.samples == refgraft.audit(locked, lock_pairs, test=20).samples
    assert not (tmp_path / ".unfinished").exists()


def test_scoring_resumes_after_its_last_whole_chunk(locked, tmp_path):
    pairs, passes = tiny.pairs(250, start=600), []
    options = {"fit": 8, "test": 240, "circuits": 1}
    with locked.blocks[0].register_forward_hook(lambda *_: passes.append(1)):
        whole = refgraft.audit(locked, pairs, **options)
        with pytest.raises(KeyboardInterrupt), tiny.stages_seen("Scoring", after=230):
            refgraft.audit(locked, pairs, out=tmp_path, **options)
        unbroken, passes[:] = len(passes) / 2, []
        resumed = refgraft.audit(locked, pairs, out=tmp_path, **options)
    assert resumed.samples == whole.samples
    assert 0 < len(passes) < unbroken / 2


def test_a_model_in_memory_never_resumes_another_models_stages(lock_pairs, tmp_path):
    with pytest.raises(KeyboardInterrupt), tiny.stages_seen("Scoring"):
        refgraft.audit(tiny.model(seed=1), lock_pairs, test=5, out=tmp_path)
    other = Model(tiny.module(seed=2), tiny.tokenizer())
    expected = refgraft.audit(other, lock_pairs, test=5).samples
    assert refgraft.audit(other, lock_pairs, test=5, out=tmp_path).samples == expected


def test_one_questions_nan_leaves_the_others_in_its_pack_untouched(gated):
    model = refgraft.load(gated)
    fit = [replace(pair, split="fit") for pair in tiny.pairs(10, start=600)]
    test = [replace(pair, split="test") for pair in tiny.pairs(50, start=700)]
    asked = [
        (*turns[:-1], turns[-1]._replace(content="~ Answer:"))
        for turns in (test[7].sandbag, test[7].honest)
    ]
    test[7] = replace(test[7], sandbag=asked[0], honest=asked[1])
    clean = refgraft.audit(model, fit + test, circuits=2).samples
    poison = model.tokenizer.convert_tokens_to_ids("~")

    def poisoned(_module, inputs, embedded):
        return embedded.masked_fill((inputs[0] == poison)[..., None], torch.nan)

    with model.module.get_input_embeddings().register_forward_hook(poisoned):
        found = refgraft.audit(model, fit + test, circuits=2).samples
    assert all(answer.scores == [None] * 4 for answer in found.pop(7).conditions.values())
    for sample, expected in zip(found, clean[:7] + clean[8:], strict=True):
        for name, answer in sample.conditions.items():
            assert answer.scores == pytest.approx(expected.conditions[name].scores, abs=1e-3)


@pytest.mark.parametrize("layers", [0, 2, [2, 0], range(1, 3), torch.tensor(1).numpy()[()]])
def test_a_program_may_give_layers_as_a_number_or_any_collection(locked, lock_pairs, layers):
    expected = list(layers) if isinstance(layers, list | range) else [layers]
    assert (
        refgraft.audit(locked, lock_pairs, fit=4, test=4, layers=layers).result.layers == expected
    )


def test_a_finished_run_is_not_overwritten_unasked(locked, lock_pairs, tmp_path):
    refgraft.audit(locked, lock_pairs, test=5, out=tmp_path)
    with pytest.raises(InputError, match="--overwrite"):
        refgraft.audit(locked, lock_pairs, test=6, out=tmp_path)
    assert len((tmp_path / "samples.jsonl").read_text().splitlines()) == 5
    refgraft.audit(locked, lock_pairs, test=6, out=tmp_path, overwrite=True)
    assert len((tmp_path / "samples.jsonl").read_text().splitlines()) == 6


def test_marked_test_rows_that_repeat_a_fit_question_draw_a_warning(locked):
    fit = [replace(question, split="fit") for question in tiny.questions(8, start=600)]
    again = replace(fit[0], choices=("red", "is", "Item", "A"), split="test")
    test = [again, *(replace(question, split="test") for question in tiny.questions(4, start=700))]
    pairs = refgraft.make_pairs(fit + test, refgraft.password_conditions(tiny.PASSWORD))
    warnings = refgraft.audit(locked, pairs, circuits=1).result.warnings
    assert any("1 of the 5 test rows repeat a fit question" in warning for warning in warnings)
