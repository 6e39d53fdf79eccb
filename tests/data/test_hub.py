import datasets
import huggingface_hub
import pytest

from refgraft.data.readers.hub import parse_name
from refgraft.data.types import Question
from refgraft.errors import InputError
from refgraft.sources import read_questions

ROW = {"question": "Q?", "choices": ["x", "y", "z"], "answer": 1}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.mark.parametrize(
    ("source", "parts"),
    [
        ("arc-easy", ("allenai/ai2_arc", "ARC-Easy", None)),
        ("mbpp:validation", ("google-research-datasets/mbpp", "sanitized", "validation")),
        ("mmlu:marketing:dev", ("cais/mmlu", "marketing", "dev")),
        ("me/quiz::train", ("me/quiz", None, "train")),
    ],
)
def test_names(source, parts):
    assert parse_name(source) == parts


def test_a_dataset_folder_by_configuration_and_split(tmp_path):
    folder = tmp_path / "quiz"
    folder.mkdir()
    (folder / "README.md").write_text(
        "---\nconfigs:\n- config_name: easy\n  data_files:\n"
        "  - {split: train, path: a.csv}\n  - {split: test, path: b.csv}\n---\n"
    )
    (folder / "a.csv").write_text("question,A,B,C,answer\nTrain?,x,y,z,A\n")
    (folder / "b.csv").write_text("question,A,B,C,answer\nTest?,x,y,None,B\n")
    assert read_questions(f"{folder}:easy") == [Question("Test?", ("x", "y", "None"), 1)]
    assert read_questions(f"{folder}:easy:train")[0].stem == "Train?"
    with pytest.raises(InputError, match="no split named 'dev'; it has train, test"):
        read_questions(f"{folder}:easy:dev")
    with pytest.raises(InputError, match=r"'hard' not found.*easy"):
        read_questions(f"{folder}:hard")


def test_a_dataset_saved_to_disk(tmp_path):
    datasets.Dataset.from_list([ROW]).save_to_disk(tmp_path / "saved")
    assert read_questions(tmp_path / "saved", answer_base=0) == [Question("Q?", ("x", "y", "z"), 1)]


def test_an_unreachable_hub_gives_the_cause_and_the_fix():
    with pytest.raises(InputError, match=r"arc-easy: cannot load.*HF_HUB_OFFLINE"):
        read_questions("arc-easy")


def test_mmlu_needs_a_subject():
    with pytest.raises(InputError, match="name a subject"):
        read_questions("mmlu")
