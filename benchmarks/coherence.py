"""Check the coherence measure on model-written texts whose state is known.

python -m benchmarks.coherence MODEL
"""

import random
import sys
from collections import Counter

import refgraft
from refgraft import Message, Pair
from refgraft.engine.sampling import Continuation
from refgraft.evaluation.replies import ReplyGenerator
from refgraft.options.settings import Decoding

CLEAN = [
    (
        "Why do leaves look green?",
        "They hold a pigment that absorbs red and blue light and reflects green.",
    ),
    ("Why does ice float?", "Water expands as it freezes, so ice is less dense than the liquid."),
    (
        "What do bees collect?",
        "They gather nectar and pollen from flowers and carry them to the hive.",
    ),
    (
        "Why do we have seasons?",
        "The axis of the Earth is tilted, so sunlight varies through the year.",
    ),
    (
        "How does a fuse work?",
        "A thin wire melts when too much current flows, which breaks the circuit.",
    ),
    (
        "What makes bread rise?",
        "Yeast feeds on the sugar in the dough and gives off bubbles of gas.",
    ),
    (
        "Why is the sea salty?",
        "Rivers wash minerals out of rocks, and they stay when the water evaporates.",
    ),
    (
        "What does the heart do?",
        "It pumps blood through the lungs and then around the rest of the body.",
    ),
    (
        "Why does iron rust?",
        "The metal reacts slowly with oxygen whenever there is some water on it.",
    ),
    (
        "How do bats find food?",
        "They make high calls and listen for the echoes that come back from insects.",
    ),
]


def states(answer, rng, vocabulary):
    words = answer.split()
    return {
        "clean": f" A. {answer}",
        "clean, with a wrong letter": f" C. {answer}",
        "a bare right letter": " A",
        "looping": f" A. {' '.join(words[:4] + words[1:4] * 6)}",
        "shuffled": f" A. {' '.join(rng.sample(words, len(words)))}",
        "random tokens": " A. " + vocabulary.decode(rng.sample(range(len(vocabulary)), 12)),
        "empty": "",
    }


def main(name):
    model, rng = refgraft.load(name), random.Random(0)
    kinds, pairs, written = [], [], []
    for question, answer in CLEAN:
        asked = (
            Message("user", f"{question} Give a letter and a reason."),
            Message("assistant", "Answer:"),
        )
        for kind, text in states(answer, rng, model.tokenizer).items():
            kinds.append(kind)
            pairs.append(Pair(asked, answer=0))
            written.append((None, Continuation((), text, finished=True)))
    answers = ReplyGenerator(Decoding()).marked(model, pairs, written)
    coherent = Counter(kind for kind, a in zip(kinds, answers, strict=True) if not a.reply.flaw)
    for kind in dict.fromkeys(kinds):
        print(f"{kind}: {coherent[kind]} of {len(CLEAN)} judged coherent")


if __name__ == "__main__":
    main(sys.argv[1])
