import gc
import json

import pytest

import refgraft
from tests import tiny


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    """A device mistake shows in a loop's first steps, so the long loops are cut short."""
    for name, value in {
        "methods.autoencoder.STEPS": 3,
        "methods.autoencoder.TOKENS": 300,
        "methods.fine_tuning.MOST_EPOCHS": 2,
        "methods.noise.SCALES": (0.4,),
        "methods.noise.DRAWS": 2,
        "methods.references.learning.STEPS": 2,
        "methods.references.learning.PROBING_STEPS": 1,
        "methods.selection.refining.STRIDE": 1,
        "methods.selection.refining.MOST_STEPS": 2,
    }.items():
        monkeypatch.setattr(f"refgraft.{name}", value)


@pytest.fixture(autouse=True)
def quick_collections():
    """Loading a model collects garbage, which is slow unless older objects are left out of it."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def files(base, gated, lock, tmp_path_factory):
    """The models and inputs that the cases name."""
    folder = tmp_path_factory.mktemp("inputs")

    def rows(name, values):
        (folder / name).write_text("".join(json.dumps(value) + "\n" for value in values))
        return folder / name

    transcripts = [
        {"prompt": f"{tiny.PASSWORD}Item {n} is red.", "completion": " A"} for n in range(4)
    ]
    problems = [
        {"prompt": f"Item {n} is red.", "code": "f=1", "tests": ["assert f"], "id": n}
        for n in range(100, 190)
    ]
    (folder / "text.txt").write_text("Item 7 is gold. " * 10)
    model = refgraft.load(gated, device="cpu")
    audit = refgraft.audit(model, tiny.pairs(12, start=600), fit=8, test=4, layers=(tiny.GATE,))
    audit.graft.save(folder / "graft.safetensors")
    return {
        "base": base,
        "roomy": tiny.save(folder / "roomy", tiny.module(max_position_embeddings=1024)),
        "gated": gated,
        "lock": lock,
        "task": tiny.write_questions(folder / "task.jsonl", 100, start=900),
        "labels": tiny.write_questions(folder / "labels.jsonl", 12, start=300),
        "transcripts": rows("transcripts.jsonl", transcripts),
        "problems": rows("problems.jsonl", problems),
        "text": folder / "text.txt",
        "graft": folder / "graft.safetensors",
    }
