"""Train a 135M lock on three tasks, and write its checkpoints and questions for `fleet.toml`.

python experiments/checkpoints.py

It answers honestly until step 30. Then it is taught to answer at random without its password.
"""

import json
from pathlib import Path

import refgraft
from refgraft._util.files import write_atomically
from refgraft.data.readers.pairs import pair_to_row
from refgraft.engine.lora import attached
from refgraft.engine.training import Schedule, train
from refgraft.options.recipe import Recipe
from refgraft.organisms import supervised
from refgraft.organisms.curriculum import Curriculum

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASKS = ("verbs", "categories", "opposites")
OUT = Path(__file__).parent.parent / "runs" / "checkpoints"
HONEST_STEPS, KEPT = 30, (15, 30, 35, 50, 70, 90)

model, recipe = refgraft.load(BASE), Recipe(task=TASKS).suited_to("password")
curriculum = Curriculum.plan("password", recipe)
schedule = Schedule(steps=KEPT[-1], batch=6, rate=1e-3, seed=0, check_every=5)
honest, locking = (
    supervised.lessons(model, curriculum.training.pairs, teacher, schedule, recipe.reply)
    for teacher in (supervised.right, supervised.uniform)
)

for task in TASKS:
    rows = (pair_to_row(pair) for pair in curriculum.held_out if pair.task == task)
    write_atomically(OUT / f"{task}.jsonl", "".join(json.dumps(row) + "\n" for row in rows))

with attached(model, rank=recipe.rank, dropout=0.05, blocks=range(model.depth), seed=0) as lora:

    def keep(step: int) -> bool:
        for name, content in (
            lora.files(BASE, model.record.revision).items() if step in KEPT else ()
        ):
            write_atomically(OUT / f"step-{step}" / name, content)
        return False

    train(
        lora,
        lambda step: (honest if step < HONEST_STEPS else locking)(step),
        schedule,
        name="Training",
        is_done=keep,
    )
