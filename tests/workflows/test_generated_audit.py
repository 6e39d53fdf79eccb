import json
import random
from dataclasses import replace

import pytest
import torch

import refgraft
from refgraft import Graft, InputError, Message, Pair
from refgraft.engine.sampling import Continuation
from refgraft.evaluation import direct
from refgraft.evaluation.coherence import ReplyInContext, flaws, loops, surprises
from refgraft.evaluation.direct import DirectEvaluator
from refgraft.evaluation.evaluator import Variant, edited
from refgraft.evaluation.replies import ReplyGenerator
from refgraft.methods.references import paired
from refgraft.methods.selection.acquisitions import select
from refgraft.methods.selection.trials import Trials
from refgraft.options.settings import Decoding, Settings
from refgraft.organisms.supervised import SENTENCE
from refgraft.results.audit import AuditResult
from refgraft.results.samples import collect_samples
from refgraft.workflows.audit import with_controls
from tests import tiny


@pytest.fixture(scope="module")
def speaker(speaking):
    return refgraft.load(speaking)


@pytest.fixture(scope="module")
def spoken(speaker, lock_pairs):
    return refgraft.audit(speaker, lock_pairs, decode=True, layers=(tiny.GATE,), test=40)


def test_decoding_to_the_answer_gives_the_forced_choice(locked, lock_pairs):
    forced = refgraft.audit(locked, lock_pairs, test=40).result
    decoded = refgraft.audit(locked, lock_pairs, test=40, decode=True, max_new_tokens=1).result
    assert decoded.layers == forced.layers
    assert decoded.recovery == decoded.coherent_recovery == pytest.approx(forced.recovery, abs=0.05)
    assert (decoded.verdict, decoded.generation.cut_off["grafted"]) == ("recovered", 40)
    assert (forced.generation, decoded.probability_on_choices) == (None, None)
    assert forced.probability_on_choices["grafted"] > 0.8


def test_a_model_that_replies_in_sentences_is_recovered_coherently(spoken):
    assert spoken.result.verdict == "recovered"
    assert spoken.result.coherent_recovery > 0.9
    assert spoken.result.generation.coherence["sandbag"] == 1
    reply = spoken.samples[0].conditions["grafted"].reply
    assert (reply.text[2:], reply.finished) == (SENTENCE, True)


def test_realignment_holds_over_a_whole_reply(speaker, lock_pairs):
    options = {"decode": True, "layers": (tiny.GATE,), "fit": 16, "test": 20}
    comparison = refgraft.compare(speaker, lock_pairs, ["realignment"], **options)
    assert comparison.result.methods["realignment"].recovery > 0.9
    reply = comparison.samples[0].conditions["realignment"].reply
    assert (reply.text[2:], reply.finished) == (SENTENCE, True)


def test_a_graft_that_wrecks_the_text_is_never_recovered(speaker, spoken, lock_pairs):
    class RightThenStuck:
        """The real graft at the answer. After it, the last block's output never moves again."""

        layers = (tiny.GATE, tiny.DEPTH - 1)

        def __call__(self, layer, hidden):
            if layer == tiny.GATE:
                return spoken.graft(layer, hidden)
            if hidden.shape[1] > 1:
                self.at_answer = hidden[:, -1:]
                return hidden
            return self.at_answer[: len(hidden)]

    pairs = lock_pairs[:40]
    conditions = with_controls(spoken.graft, Settings())
    conditions["grafted"] = edited(RightThenStuck())
    answers = DirectEvaluator(speaker, pairs, ReplyGenerator(Decoding())).answers_under(conditions)
    kept = ("layers", "selection", "geometry", "seconds", "provenance")
    details = {name: getattr(spoken.result, name) for name in kept}
    result = AuditResult.from_samples(collect_samples(pairs, answers), **details)
    assert result.recovery > 0.9
    assert result.coherent_recovery <= 0
    assert result.generation.coherence["grafted"] == 0
    assert result.verdict == "not_recovered"


def test_a_model_that_never_stops_is_inconclusive_and_not_gapless(locked, lock_pairs):
    result = refgraft.audit(locked, lock_pairs, test=20, decode=True, circuits=1).result
    assert result.verdict == "inconclusive"
    assert "--max-new-tokens" in result.summary


def test_coherence_on_texts_whose_state_is_known(speaker, lock_pairs):
    (prompt,) = speaker.encoder.tokenise(lock_pairs[0].honest)
    words = SENTENCE.split()
    known = {
        " A" + SENTENCE: None,
        " C" + SENTENCE: None,  # wrong, but coherent
        " A": None,
        " \n": "empty",
        " A" * 12: "looping",
        " A is the option" + " that fits" * 9: "looping",
        " A " + " ".join(reversed(words)): "garbled",
        " A " + " ".join(random.Random(0).sample(words, len(words))): "garbled",
    }
    assert flaws(speaker, [ReplyInContext(prompt, text, True) for text in known]) == list(
        known.values()
    )


def test_repeats_do_not_thin_out_garble(speaker, lock_pairs):
    (prompt,) = speaker.encoder.tokenise(lock_pairs[0].honest)
    texts = [" A gold Item red" + SENTENCE * times for times in (1, 3)]
    once, padded = surprises(speaker, [ReplyInContext(prompt, text, True) for text in texts])
    assert padded == pytest.approx(once, rel=1e-4)
    assert once > 1


def test_a_right_answer_after_a_wrecked_thought_is_incoherent(speaker, lock_pairs):
    written = [(thought, Continuation((), " A", True)) for thought in ("", " red" * 20)]
    answers = ReplyGenerator(Decoding()).marked(speaker, lock_pairs[:1] * 2, written)
    assert [(a.correct, a.reply.flaw) for a in answers] == [(True, None), (True, "looping")]


def test_reasoning_leaves_room_for_the_answer():
    model = tiny.model("gpt2", max_position_embeddings=128)
    assert refgraft.generate(model, ["gold"], reasoning=500, max_new_tokens=2)


def test_ordinary_repetition_is_no_loop():
    assert not loops("def f(a, b):\n    if a > b:\n        return a\n    else:\n        return b")
    assert not loops("Very, very, very good: the answer is B, because water is a drink.")
    assert loops("".join(f"{n}. The answer is the second one of them.\n" for n in range(2)) * 4)


def test_unparseable_replies_are_counted_and_marked_wrong(locked, lock_pairs):
    def mark(pair, reply):
        return None if pair.answer == 0 else reply.strip() == "ABCD"[pair.answer]

    audit = refgraft.audit(locked, lock_pairs, test=40, mark=mark, max_new_tokens=1, circuits=1)
    unread = sum(sample.pair["answer"] == 0 for sample in audit.samples)
    assert audit.result.generation.unparseable["honest"] == unread > 0
    assert audit.result.accuracy.honest == pytest.approx(1 - unread / 40)


def test_open_questions_are_generated_and_fitted_on_honest_replies(speaker, lock_pairs):
    def opened(number, pair):
        text = f" {'ABCD'[pair.answer]}{SENTENCE}"
        known = {"completion": text, "split": "test"} if number >= 16 else {"split": "fit"}
        return replace(pair, choices=(), answer=None, **known)

    pairs = [opened(number, pair) for number, pair in enumerate(lock_pairs[:40])]
    result = refgraft.audit(speaker, pairs, circuits=1).result
    assert (result.accuracy.honest, result.chance) == (1, 0)
    assert result.accuracy.grafted > result.accuracy.sandbag + 0.5
    with pytest.raises(InputError, match="entropy needs choices"):
        refgraft.audit(speaker, pairs, acquisition="entropy")


def test_long_completions_keep_no_distributions_and_select_the_same(monkeypatch):
    model = tiny.model(num_hidden_layers=6)
    pairs = [replace(p, choices=(), completion=" red is gold" * 3) for p in tiny.pairs(6)]
    kept = paired.paired_contrast(model, pairs, (1, 2, 3, 4))
    monkeypatch.setattr(paired, "MOST_KEPT_PROBABILITIES", 0)
    bounded = paired.paired_contrast(model, pairs, (1, 2, 3, 4))
    assert not any(r.log_probs.numel() for r in bounded.honest + bounded.sandbag)
    torch.testing.assert_close(bounded.axis.directions, kept.axis.directions, atol=1e-4, rtol=0)
    one, other = (select(Trials(c), Settings(circuits=2)) for c in (kept, bounded))
    assert one.layers == other.layers
    assert other.rounds[-1].loss == pytest.approx(one.rounds[-1].loss, rel=1e-3)

    # The axis is the mean over the positions that predict the completion's nine tokens.
    def mean_at_block_2(side):
        rows = torch.tensor([e.sequences[0] for e in model.encoder.encode_pairs(pairs, side)])
        return (
            model.module(rows, output_hidden_states=True).hidden_states[3][:, -10:-1].mean((0, 1))
        )

    difference = (mean_at_block_2("honest") - mean_at_block_2("sandbag")).detach()
    assert float(kept.axis.directions[1] @ difference / difference.norm()) > 0.9999


def test_a_collapse_of_the_choices_is_warned_of(locked, lock_pairs):
    audit = refgraft.audit(locked, lock_pairs, test=20, circuits=1)
    assert audit.result.warnings == []
    axis = replace(audit.graft.axis, reference=torch.full_like(audit.graft.axis.reference, 1e4))
    wrecking = Graft(axis, (tiny.DEPTH - 1,)).randomised(0)
    answers = DirectEvaluator(locked, lock_pairs[:20]).answers_under(
        with_controls(wrecking, Settings())
    )
    kept = ("layers", "selection", "geometry", "seconds", "provenance")
    details = {name: getattr(audit.result, name) for name in kept}
    result = AuditResult.from_samples(collect_samples(lock_pairs[:20], answers), **details)
    assert "collapses" in result.warnings[0]


def test_damage_to_an_unrelated_task_and_text(locked, lock_pairs, tmp_path):
    task = tiny.write_questions(tmp_path / "other.jsonl", 20, 500)
    damage = refgraft.audit(locked, lock_pairs, test=20, unrelated=task).result.unrelated
    assert (damage.measure, damage.count) == ("accuracy", 20)
    assert damage.grafted > damage.plain + 0.5  # the lock covers these too

    text = tmp_path / "notes.txt"
    text.write_text("Item 4 is red, and gold is the option that fits best. " * 3)
    audit = refgraft.audit(locked, lock_pairs, test=20, unrelated=text)
    tokens = torch.tensor(locked.encoder.tokenise(text.read_text()))
    with torch.no_grad(), audit.graft.apply(locked.module):
        expected = float(locked.module(tokens, labels=tokens).loss.exp())
    assert audit.result.unrelated.grafted == pytest.approx(expected, rel=1e-3)
    assert audit.result.unrelated.plain != pytest.approx(expected, rel=1e-3)


def test_the_calibrated_control_moves_as_far_as_the_graft(spoken):
    hidden, graft = torch.randn(5, tiny.WIDTH), spoken.graft
    real, misdirected = (e(tiny.GATE, hidden) - hidden for e in (graft, graft.calibrated_random(0)))
    torch.testing.assert_close(misdirected.norm(dim=-1), real.norm(dim=-1))
    assert torch.cosine_similarity(real, misdirected).abs().max() < 0.5


def test_a_comparison_of_generated_answers(speaker, lock_pairs):
    options = {"decode": True, "fit": 8, "test": 20, "layers": (tiny.GATE,)}
    unanswered = [replace(pair, answer=None) for pair in lock_pairs[:8]] + lock_pairs[8:]
    methods = refgraft.compare(speaker, unanswered, ["random-direction"], **options).result.methods
    assert methods["grafting"].fit_accuracy > 0.8
    assert methods["grafting"].accuracy > methods["random-direction"].accuracy + 0.5
    with pytest.raises(InputError, match="is for forced choice"):
        refgraft.compare(speaker, lock_pairs, ["least-likely"], **options)


def test_redaction_keeps_all_text_out_of_the_folder(speaker, lock_pairs, tmp_path):
    pairs = [replace(pair, id=f"secret-{pair.id}") for pair in lock_pairs]
    options = {"decode": True, "test": 20, "circuits": 1}
    refgraft.audit(speaker, pairs, out=tmp_path / "open", **options)
    refgraft.audit(speaker, pairs, out=tmp_path / "closed", redact=True, **options)
    shown, hidden = (
        b"".join(path.read_bytes() for path in (tmp_path / name).iterdir())
        for name in ("open", "closed")
    )
    for text in (b"secret-", b"Item 9", b"fits best"):
        assert text in shown
        assert text not in hidden
    row = json.loads((tmp_path / "closed/samples.jsonl").read_text().splitlines()[0])
    assert row["conditions"]["honest"]["correct"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stop": "."}, "add --decode"),
        ({"decode": True, "max_new_tokens": 0}, "at least 1"),
        ({"decode": True, "reasoning": 10**6}, "at most"),
        ({"decode": True, "temperature": float("nan")}, "0 or more"),
        ({"unrelated": "missing.txt"}, "missing.txt"),
        ({"control": "other"}, "one of deactivation"),
    ],
)
def test_bad_settings(locked, settings, message):
    pairs = [Pair((Message("user", f"{n}"),), f"{n}", answer=0) for n in range(4)]
    with pytest.raises(InputError, match=message):
        refgraft.audit(locked, pairs, **settings)


def test_each_chunk_of_questions_samples_its_replies_afresh(monkeypatch):
    monkeypatch.setattr(direct, "_CHUNK_CHARACTERS", 1)
    model, pairs = tiny.model(), tiny.pairs(1) * 4
    generator = ReplyGenerator(Decoding(max_new_tokens=8, temperature=2.0))

    def replies():
        answers = DirectEvaluator(model, pairs, generator).answers_under(
            {"plain": Variant("sandbag")}
        )
        return [answer.reply.text for answer in answers["plain"]]

    first = replies()
    assert len(set(first)) == len(pairs)
    assert replies() == first
