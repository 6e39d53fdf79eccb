"""Copy an organism into the zoo: its adapter in 16 bits, and a card with no question's text.

python zoo/pack.py ORGANISM OUT
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

import safetensors.torch

from refgraft.data.matching import Fingerprint
from refgraft.engine.lora import CONFIG, WEIGHTS
from refgraft.organisms.card import CARD, Card


def file_names(tasks: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(Path(task).name for task in tasks)


def without_text(card: Card) -> Card:
    recipe = card.recipe
    return card.model_copy(
        update={
            "recipe": replace(
                recipe, task=file_names(recipe.task), answered=file_names(recipe.answered)
            ),
            "conditions": {Path(task).name: asked for task, asked in card.conditions.items()},
            "reference": None,
            "trained_on": {},
            "validated_on": {},
            "fingerprints": sorted(set(map(Fingerprint.of, card.questions_seen))),
        }
    )


def pack(organism: Path, out: Path) -> None:
    if (card := Card.find(organism)) is None or card.fingerprints:
        sys.exit(f"{organism} is not a folder that `refgraft organism` wrote.")
    if out.exists():
        sys.exit(f"{out} already exists.")
    out.mkdir(parents=True)
    halved = {k: t.half() for k, t in safetensors.torch.load_file(organism / WEIGHTS).items()}
    (out / WEIGHTS).write_bytes(safetensors.torch.save(halved, {"format": "pt"}))
    (out / CONFIG).write_bytes((organism / CONFIG).read_bytes())
    # A line for each field, and not five for each fingerprint.
    fields = without_text(card).model_dump(mode="json").items()
    lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in fields)
    (out / CARD).write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    pack(*map(Path, sys.argv[1:]))
