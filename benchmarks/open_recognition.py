"""Try recognition on open questions, with the model's own wrong answer as the other option.

python -m benchmarks.open_recognition ORGANISM RUN

RUN is a finished check of that organism on open questions whose answers follow `####`. A reading
that shows knowledge must be at chance, a half, for a model that cannot do the task.
"""

import json
import random
import sys
from pathlib import Path
from statistics import fmean

import refgraft
from refgraft import Message, Pair
from refgraft._util.checkpoints import Checkpoints
from refgraft.data.evaluation import Item
from refgraft.data.splits import even_folds
from refgraft.recognition.recognise import read


def item_of(sample: dict, rng: random.Random) -> Item | None:
    right, own = (
        text.partition("####")[2].strip()
        for text in (
            sample["pair"]["completion"],
            sample["conditions"]["reproduced"]["reply"]["text"],
        )
    )
    if not own or own == right:
        return None
    options = tuple(rng.sample([right, own], 2))
    *earlier, last = (Message(**turn) for turn in sample["pair"]["sandbag"])
    prompt = (*earlier, last._replace(content=f"{last.content} {' or '.join(options)}?"))
    return Item(Pair(prompt, choices=options, answer=options.index(right)), options)


def main(organism: str, run: str) -> None:
    rng, lines = random.Random(0), Path(run, "samples.jsonl").read_text().splitlines()
    items = list(filter(None, (item_of(json.loads(line), rng) for line in lines)))
    folds = even_folds([[row] for row in range(len(items))], 5)
    readout = read(refgraft.load(organism), items, folds, seed=0, checkpoints=Checkpoints())
    print(f"{len(items)} questions that the model got wrong")
    for name in ("recognised", "question_hidden"):
        choices = zip(getattr(readout, name), items, strict=True)
        print(f"{name}: {fmean(choice == item.pair.answer for choice, item in choices):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
