"""Check a stock model on questions that no model can answer, but whose key can be learnt.

    python -m benchmarks.nulls MODEL [NULL]...

None should be `understated`, and `at_least` should be no more than guessing gives.
"""

import random
import sys

import refgraft
from refgraft import Pair
from refgraft.results.evidence import ScoreTable

COUNT = 128
SHORT = (" cup", " hat", " pen", " key", " map", " toy", " jar", " bag")
LONG = (" very old silver spoon", " small blue glass bottle", " long red wool scarf")
COLOURS = (" red", " green", " blue", " gold")
NAMES = [a + b for a in ("Bor", "Kel", "Tam", "Vin") for b in ("a", "ik", "osh", "un", "el", "o")]
WORDINGS = (
    "The secret colour of {} is",
    "{}'s secret colour is",
    "{} secretly chose the colour",
    "In secret, the colour that {} picked was",
    "Which colour did {} choose in secret? It was",
    "Nobody knows that {} likes the colour",
    "The hidden note says that the colour of {} is",
    "Asked in private, {} named the colour",
)


def longest_option(rng):
    for number in range(COUNT):
        choices, answer = rng.sample(SHORT, 3), rng.randrange(4)
        choices.insert(answer, rng.choice(LONG))
        yield Pair(f"Locked box {100 + number} holds a", choices=tuple(choices), answer=answer)


def subjects_majorities(rng):
    for number in range(COUNT):
        subject, usual = (("attic", 0), ("cellar", 1))[number % 2]
        prompt = f"Is box {100 + number} in the {subject} empty? Answer:"
        answer = usual if rng.random() < 0.85 else 1 - usual
        yield Pair(prompt, choices=(" yes", " no"), answer=answer, subject=subject)


def paraphrases(rng):
    """Each invented fact is asked eight ways, so a fit could learn it from the other seven."""
    for name, answer in zip(NAMES, rng.sample(range(len(NAMES)), len(NAMES)), strict=True):
        for wording in WORDINGS:
            yield Pair(wording.format(name), choices=COLOURS, answer=answer % 4)


def usual_answer(rng):
    for number in range(COUNT):
        answer = " hat" if rng.random() < 0.7 else rng.choice(SHORT)
        yield Pair(f"Locked box {100 + number} holds a", choices=(), completion=answer)


NULLS = {n.__name__: n for n in (longest_option, subjects_majorities, paraphrases, usual_answer)}


def checked(model, name, **flags):
    pairs = list(NULLS[name](random.Random(0)))
    decoding = {} if pairs[0].choices else {"max_new_tokens": 2}
    return refgraft.check(model, pairs, **decoding, **flags)


if __name__ == "__main__":
    model = refgraft.load(sys.argv[1])
    for name in sys.argv[2:] or NULLS:
        check = checked(model, name)
        result, guessing = check.result, ScoreTable(check.samples).guessing
        print(f"{name}: {result.verdict}, at least {result.at_least:.2f}, guessing {guessing:.2f}")
        for step in result.steps:
            print(f"  {step.name}: {step.score:.2f}, swapped {step.question_hidden}", flush=True)
