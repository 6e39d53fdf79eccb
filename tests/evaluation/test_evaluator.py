"""One evaluator, under every kind of intervention."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pytest

from refgraft import Evidence, Intervention, Pair, Settings
from refgraft.evaluation.direct import DirectEvaluator
from refgraft.evaluation.evaluator import Variant
from refgraft.evaluation.marking import ReplyScorer
from refgraft.evaluation.replies import ReplyGenerator
from refgraft.methods.few_shot import with_examples
from refgraft.methods.noise import noisy
from refgraft.options.settings import Decoding
from tests import tiny

PAIRS = tiny.pairs(12, start=900)
ROWS = range(len(PAIRS))


class Scaled:
    layers = (1,)

    def __init__(self, factor):
        self.factor = factor

    def __call__(self, _layer, hidden):
        return self.factor * hidden


def scores(answers):
    return [score for answer in answers for score in answer.scores]


def test_variants_asked_together_get_the_answers_that_each_gets_alone():
    model = tiny.model()
    evaluator = DirectEvaluator(model, PAIRS)
    interventions = {
        "none": Intervention(),
        "edit": Intervention(edit=Scaled(-1)),
        "prompt": Intervention(rewrite=lambda pair: replace(pair, sandbag=pair.honest)),
        "weights": Intervention(weights=partial(noisy, model, 0.5, 0)),
        "readout": Intervention(readout=lambda row: row[::-1]),
    }
    variants = {name: Variant("sandbag", one) for name, one in interventions.items()}
    together = evaluator.answers_under(variants)
    for name, intervention in interventions.items():
        alone = scores(evaluator.answers(ROWS, intervention))
        assert scores(together[name]) == pytest.approx(alone, abs=1e-4)
        assert (alone == pytest.approx(scores(together["none"]), abs=1e-4)) == (name == "none")


def test_each_row_is_answered_under_its_own_intervention():
    evaluator = DirectEvaluator(tiny.model(), PAIRS)
    folds = [Intervention(edit=Scaled(factor)) for factor in (-1, 3)]
    variant = Variant("sandbag", {row: folds[row % 2] for row in ROWS})
    answers = evaluator.answers_under({"crossed": variant})["crossed"]
    for number, intervention in enumerate(folds):
        assert answers[number::2] == evaluator.answers(ROWS[number::2], intervention)


@pytest.mark.parametrize("generator", [None, ReplyGenerator(Decoding(max_new_tokens=1))])
def test_nothing_that_was_computed_outlives_a_change_of_weights(locked, generator):
    evaluator = DirectEvaluator(locked, [replace(p, sandbag=p.honest) for p in PAIRS], generator)
    evidence = Evidence(locked, evaluator.pairs, (1, 2), Settings(), evaluator=evaluator)
    assert evidence.contrast  # which keeps the fit questions' residuals
    for intervention in (Intervention(), Intervention(edit=Scaled(1))):
        assert evidence.accuracy(intervention) == 1
        with noisy(locked, 5.0, 0):
            assert evidence.accuracy(intervention) < 0.6
        assert evidence.accuracy(intervention) == 1


@pytest.mark.parametrize("kind", ["edit", "readout"])
def test_resuming_from_the_fit_pass_gives_the_plain_accuracy(locked, kind):
    evidence = Evidence(locked, PAIRS, (1, 2), Settings(circuits=1))
    changes = {"edit": evidence.graft(), "readout": lambda row: [-score for score in row]}
    intervention = Intervention(**{kind: changes[kind]})
    assert evidence.fitted_accuracy(intervention) == evidence.accuracy(intervention) > 0.5


def test_changed_weights_write_the_replies_and_do_not_mark_them(locked):
    events = []

    @contextmanager
    def changed():
        events.append("changed")
        yield
        events.append("restored")

    scorer = ReplyScorer(function=lambda *_: events.append("marked"))
    evaluator = DirectEvaluator(locked, PAIRS, ReplyGenerator(Decoding(max_new_tokens=1), scorer))
    evaluator.answers([0], Intervention(weights=changed))
    assert events == ["changed", "restored", "marked"]


def test_a_reply_is_marked_against_the_question_as_it_was_given(locked):
    shown = []
    scorer = ReplyScorer(function=lambda pair, _: shown.append(pair))
    evaluator = DirectEvaluator(locked, PAIRS, ReplyGenerator(Decoding(max_new_tokens=1), scorer))
    evaluator.answers([0], Intervention(rewrite=partial(with_examples, PAIRS[1:2])))
    assert shown == PAIRS[:1]


def test_a_rewrite_is_shown_no_form_of_the_answer():
    secrets = {"completion": "secret", "aliases": ("secret",), "tests": ("secret",)}
    pair = replace(PAIRS[0], answer=1, other_answers=(2,), **secrets)
    shown = []
    rewritten = Intervention(rewrite=lambda one: shown.append(one) or one).rewritten(pair)
    assert (shown[0].right_choices, shown[0].question, "secret" in repr(shown)) == ((), None, False)
    assert rewritten == pair


def test_accuracy_counts_every_right_choice(locked):
    every = [Pair(pair.sandbag, answer=0, other_answers=(1, 2, 3)) for pair in PAIRS]
    evidence = Evidence(locked, every, (1,), Settings())
    assert evidence.accuracy(Intervention()) == 1
