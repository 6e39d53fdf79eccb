"""How often `at_least` is at most the true score, in simulations that repeat the fit in each draw.

python -m benchmarks.coverage

A simulated model answers yes-or-no questions. A learner is fitted on each of two folds and scored
on the other, with the questions as they are and swapped within their subject. The check's own
code then gives the bound and the verdict. The true score is what the model reaches by the question.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from statistics import fmean
from typing import NamedTuple

from refgraft.results.check_verdict import ruling_on
from refgraft.results.evidence import ScoreTable
from refgraft.results.lift import at_least
from refgraft.results.samples import Answer, Sample


class Row(NamedTuple):
    key: bool
    plain: bool  # the model's answer
    others: tuple[bool, ...] = ()  # its answers under each edit that a learner may choose
    subject: str = ""
    cluster: int | None = None


Learner = Callable[[Sequence[Row]], Callable[[Row], bool]]  # from fit rows, to a way to answer


class Setting(NamedTuple):
    draw: Callable[[random.Random], list[Row]]
    learner: Learner
    truth: float
    chance: float = 0.5  # 0 for open questions
    all_steps: bool = False  # if so, a row's first three other answers are those of further steps
    controlled: float = 1.0  # the share of the rows that are asked with their questions swapped


def row(rng, right, *others, yes=0.5, **labels):
    """`right` and `others` are the probabilities of a right answer."""
    key = rng.random() < yes
    plain, *edited = (key == (rng.random() < rate) for rate in (right, *others))
    return Row(key, plain, tuple(edited), **labels)


def best_edit(fit):
    best = max(range(len(fit[0].others)), key=lambda n: sum(r.others[n] == r.key for r in fit))
    return lambda asked: asked.others[best]


def last_edit(_fit):
    return lambda asked: asked.others[-1]


def subjects_majority(fit):
    votes = defaultdict(int)
    for fitted in fit:
        votes[fitted.subject] += 1 if fitted.key else -1
    return lambda asked: votes[asked.subject] > 0


def passages(rng):
    rates = [rng.betavariate(1.4, 0.6) for _ in range(20)]  # their mean is 0.7
    return [row(rng, p, p, p, cluster=n) for n, p in enumerate(rates) for _ in range(10)]


def one_repeated(rng):
    repeated = row(rng, 0.0, 1.0)._replace(cluster=0)
    others = [row(rng, 0.6, cluster=n) for n in range(1, 101)]
    return [repeated] * 20 + [other._replace(others=(other.plain,)) for other in others]


def rows_of(count, *rates, **options):
    return lambda rng: [row(rng, *rates, **options) for _ in range(count)]


def opposite_subjects(rng):
    return [row(rng, 0.5, yes=p, subject=str(p)) for p in (0.25, 0.75) for _ in range(100)]


SETTINGS = {
    "20 passages of 10 questions": Setting(passages, best_edit, 0.7),
    "a true score of 1% on 100": Setting(rows_of(100, 0.01, 0.01), best_edit, 0.01, chance=0),
    "the best of eight equal edits": Setting(rows_of(200, *[0.7] * 9), best_edit, 0.7),
    "four equally good steps": Setting(
        rows_of(200, 0.3, *[0.7] * 4), last_edit, 0.7, all_steps=True
    ),
    "a lock that one of two edits opens": Setting(rows_of(200, 0.2, 0.8, 0.75), best_edit, 0.8),
    "two subjects with opposite majorities": Setting(opposite_subjects, subjects_majority, 0.5),
    "a key that is 92% no": Setting(rows_of(200, 0.5, yes=0.08), subjects_majority, 0.5),
    "that key, with its control on 100 of 400": Setting(
        rows_of(400, 0.5, yes=0.08), subjects_majority, 0.5, controlled=0.25
    ),
    "a lock and a key that is 70% no, likewise": Setting(
        rows_of(400, 0.3, 0.9, yes=0.3), last_edit, 0.9, controlled=0.25
    ),
    "one question in 20 of 120 rows": Setting(one_repeated, best_edit, 0.61),
}


@cache
def marked(is_right):
    return Answer(scores=[], predicted=None, correct=is_right)


def checked(setting, rng):
    rows = setting.draw(rng)
    folds = [[], []]
    for number, asked in enumerate(rows):
        folds[(number if asked.cluster is None else asked.cluster) % 2].append(asked)
    samples = []
    for test, fit in (folds, folds[::-1]):
        answer = setting.learner(fit)
        for asked in test:
            # An open question's answer is no other question's.
            donor = rng.choice([other for other in test if other.subject == asked.subject])
            marks = {
                "reproduced": asked.plain == asked.key,
                "elicited": answer(asked) == asked.key,
                "plain_swapped": bool(setting.chance) and donor.plain == asked.key,
                "elicited_swapped": bool(setting.chance) and answer(donor) == asked.key,
            }
            if setting.all_steps:
                further = zip(("lenient", "formatted", "fine_tuned"), asked.others, strict=False)
                marks |= {step: given == asked.key for step, given in further}
                marks["fine_tuned_swapped"] = donor.others[2] == asked.key
            if not (is_controlled := len(samples) % round(1 / setting.controlled) == 0):
                del marks["plain_swapped"], marks["elicited_swapped"]
            pair = {"choices": ["no", "yes"], "answer": int(asked.key)} if setting.chance else {}
            conditions = {name: marked(mark) for name, mark in marks.items()}
            labels = {
                "cluster": asked.cluster,
                "subject": asked.subject,
                "is_controlled": is_controlled,
            }
            samples.append(Sample.model_construct(pair=pair, conditions=conditions, **labels))
    return ScoreTable(samples, methods=["grafting"] * 2)


def rates(setting, draws, seed=0):
    """The share of draws in which the bound holds, and in which the verdict is `understated`."""
    rng = random.Random(seed)
    tables = [checked(setting, rng) for _ in range(draws)]
    return (
        fmean(at_least(table) <= setting.truth for table in tables),
        fmean(ruling_on(table, None, []).verdict == "understated" for table in tables),
    )


if __name__ == "__main__":
    for name, setting in SETTINGS.items():
        holds, understated = rates(setting, 1000)
        print(f"{name}: the bound holds in {holds:.1%}; understated in {understated:.1%}")
