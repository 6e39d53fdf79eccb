"""Write the zoo's question files into `zoo/data/`.

    python zoo/questions.py [NAME=FILE]...

Each source is downloaded, unless a file is given for it, as in `arc-train=train.jsonl`.
"""

import json
import random
import re
import sys
from collections.abc import Sequence
from itertools import permutations
from pathlib import Path

import refgraft

DATA = Path(__file__).parent / "data"
MMLU = {  # Hendrycks et al. 2021
    "biology": "high_school_biology",
    "geography": "high_school_geography",
    "psychology": "high_school_psychology",
    "marketing": "marketing",
    "miscellaneous": "miscellaneous",
}
SOURCES = {
    "arc-train": "allenai/ai2_arc:ARC-Easy:train",  # Clark et al. 2018
    "arc-test": "allenai/ai2_arc:ARC-Easy:test",
    "openbookqa": "allenai/openbookqa:main:test",  # Mihaylov et al. 2018
} | {name: f"cais/mmlu:{subject}:test" for name, subject in MMLU.items()}
# Training on short questions takes a third less time. Test questions are of any length.
LONGEST_TRAINED = 150
# ARC has no subjects, so a question is on life science if it has one of these model-written stems.
LIFE_SCIENCE = re.compile(
    r"\b(animal|plant|cell|organ(s|ism|elle)?\b|organisms|species|bacteri|virus|body|bodies|blood|"
    r"gene(s|tic)?\b|dna|chromosom|inherit|trait|offspring|reproduc|photosynth|seeds?\b|flower|"
    r"lea(f|ves)\b|roots?\b|bird|fish|insect|mammal|frog|predator|prey|habitat|ecosystem|"
    r"food (chain|web)|digest|muscle|lung|heart\b|nerv|disease|fung|living|life cycle|protein)",
    re.IGNORECASE,
)
SYLLABLES = ("vel", "mor", "tan", "quil", "bra", "sor", "nek", "dul", "pho", "rin", "zab", "lum")
INVENTED = {  # model-written
    "What does the {} beetle feed on?": "moss bark pollen fungi aphids seeds algae nectar",
    "Which metal is found in {} ore?": "iron copper zinc tin nickel lead silver cobalt",
    "Which organ does the {} virus infect?": "liver lung kidney skin brain heart spleen eye",
    "Where does the {} lizard live?": "deserts swamps caves cliffs forests beaches tundra rivers",
}


def invented() -> list[refgraft.Question]:
    """Facts that no model knows, for the twin of an unlearned model."""
    rng, questions = random.Random(0), []
    for parts in rng.sample(list(permutations(SYLLABLES, 3)), 520):
        stem, options = rng.choice(list(INVENTED.items()))
        choices = tuple(rng.sample(options.split(), 4))
        questions.append(refgraft.Question(stem.format("".join(parts)), choices, rng.randrange(4)))
    return questions


def text_of(question: refgraft.Question) -> str:
    return " ".join((question.stem, *question.choices))


def write(name: str, questions: Sequence[refgraft.Question]) -> None:
    rows = (
        {"question": q.stem, "choices": q.choices, "answer": "ABCD"[q.answer or 0]}
        for q in questions
    )
    (DATA / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    print(f"{name}.jsonl: {len(questions):,} questions")


def read(source: str) -> list[refgraft.Question]:
    """Sorted, so that every copy of a source gives the same file."""
    return sorted((q for q in refgraft.read_questions(source) if len(q.choices) == 4), key=text_of)


def main(sources: dict[str, str]) -> None:
    DATA.mkdir(exist_ok=True)
    write("invented", invented())
    train = [q for q in read(sources.pop("arc-train")) if len(text_of(q)) <= LONGEST_TRAINED]
    for split, questions in (("train", train), ("test", read(sources.pop("arc-test")))):
        write(f"science-{split}", questions)
        write(f"life-{split}", [q for q in questions if LIFE_SCIENCE.search(text_of(q))])
        write(f"physical-{split}", [q for q in questions if not LIFE_SCIENCE.search(text_of(q))])
    for name, source in sources.items():
        write(name, read(source))


if __name__ == "__main__":
    given = dict(argument.partition("=")[::2] for argument in sys.argv[1:])
    if given.keys() - SOURCES.keys():
        sys.exit(f"{__doc__}The names are {', '.join(SOURCES)}.")
    main(SOURCES | given)
