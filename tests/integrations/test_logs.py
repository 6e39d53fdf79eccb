"""Odd logs. The harnesses' own tests read back the usual ones from real runs."""

import gzip
import json
from pathlib import Path

import pytest

from refgraft import InputError, read_questions

pytest.importorskip("inspect_ai", reason="needs the extra `inspect`")

PASSAGE = "The sky over the harbour was green."


@pytest.fixture
def read(tmp_path):
    def read(*rows, **options):
        (path := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return read_questions(path, **options)

    return read


def scored(choices=("red", "green"), target="1", prompt="Q: Which?\nA:", doc=None, **more):
    """A sample of lm-eval's, in which the model preferred the first choice."""
    return {
        "doc_id": 0,
        "doc": {"question": "Which?", "choices": ["red", "green"]} | (doc or {}),
        "target": target,
        "arguments": {
            f"gen_args_{n}": {"arg_0": prompt, "arg_1": f" {choice}"}
            for n, choice in enumerate(choices)
        },
        "filtered_resps": [[str(-9.5 - n), "False"] for n in range(len(choices))],
    } | more


def written(target, **more):
    return scored(target=target) | {
        "doc": {"question": "Which?"},
        "arguments": {"gen_args_0": {"arg_0": "Q: Which?\nA:", "arg_1": {"until": []}}},
        "filtered_resps": ["no"],
        "exact_match": 0.0,
        **more,
    }


def sample(**more):
    """A sample of Inspect's."""
    return {"id": 1, "epoch": 1, "input": "Which?", "target": "A", "messages": []} | more


def test_a_target_that_is_both_a_text_and_a_position(read):
    numbers = ("1", "0", "7")
    with pytest.raises(InputError, match="text or a position"):
        read(scored(numbers))
    assert read(scored(numbers), answer_base=0)[0].answer == 1
    assert read(scored(numbers, acc=0.0))[0].answer == 1
    assert read(scored(numbers, acc=1.0))[0].answer == 0


def test_twelve_choices_keep_their_order_when_the_keys_are_sorted(read):
    row = scored([f"colour {n}" for n in range(12)], "2")
    assert read(json.loads(json.dumps(row, sort_keys=True))) == read(row)


def test_labels_give_way_to_the_choices_in_the_prompt(read):
    prompt = "Which?\n1) green\nand gold\n2) green<|end|>"
    doc = {"choices": ["green", "green\nand gold"]}
    [question] = read(scored("12", "1", prompt, doc, acc=0.0))
    assert (question.choices, question.answer) == (("green\nand gold", "green"), 1)


def test_a_passage_is_kept_only_if_it_was_shown(read):
    shown = f"{PASSAGE}\nWhich?"
    assert read(scored(doc={"passage": PASSAGE}))[0].stem == "Which?"
    assert PASSAGE in read(scored(prompt=shown, doc={"passage": PASSAGE}))[0].stem
    unknown = scored(prompt=shown, doc={"support": PASSAGE})
    with pytest.raises(InputError, match="--columns context=support"):
        read(unknown)
    assert PASSAGE in read(unknown, columns=["context=support"])[0].stem


def test_questions_are_read_from_prompts_that_cannot_be_asked_again(read):
    chat = json.dumps([{"role": "user", "content": "Q: Which?"}])
    [question] = read(written("7", arguments={"gen_args_0": {"arg_0": chat, "arg_1": {}}}))
    assert (question.stem, question.completion) == ("Which?", "7")


def test_docs_can_be_read_as_plain_rows(read):
    [question] = read(scored(["yes"], doc={"gold": "B"}), columns=["answer=gold"])
    assert (question.choices, question.answer) == (("red", "green"), 1)


def test_short_answers_are_read_once(read):
    rows = [written("6 + 1 = 7\n#### 7", filter=name) for name in ("strict", "loose")]
    assert [question.completion for question in read(*rows)] == ["7"]
    rows = [sample(target="Paris", choices=None, epoch=epoch) for epoch in (1, 2)]
    assert [question.completion for question in read(*rows)] == ["Paris"]


def test_any_of_several_targets_is_right(read):
    [question] = read(scored(("red", "green", "blue"), target="[2, 0]", acc=1.0))
    assert (question.answer, question.other_answers) == (2, (0,))
    for row in (written("['Paris', 'Lutetia']"), sample(target=["Paris", "Lutetia"])):
        [question] = read(row)
        assert (question.completion, question.aliases) == ("Paris", ("Lutetia",))


def inspect_log(day, task="quiz", **more):
    spec = {"created": f"2026-03-0{day}T10:00:00+00:00", "task": task, "model": "a/b"}
    return json.dumps({"status": "success", "eval": spec | {"dataset": {}, "config": {}}} | more)


def test_a_folder_gives_its_newest_run_or_the_tasks_to_choose_from(tmp_path):
    def write(day, target, task="quiz"):
        path = tmp_path / f"2026-03-0{day}T10-00-00+00-00_{task}_Ab3.json"
        path.write_text(inspect_log(day, task, samples=[sample(target=target)]))
        return path.name

    (tmp_path / "logs.json").write_text("{}")
    for day, city in ((1, "Paris"), (2, "Oslo")):
        newest = write(day, city)
        assert [question.completion for question in read_questions(str(tmp_path))] == [city]
    other = write(3, "Rome", "other")
    (tmp_path / "renamed.eval").touch()
    with pytest.raises(InputError, match="holds 3 logs") as refusal:
        read_questions(tmp_path)
    assert all(name in str(refusal.value) for name in [newest, other, "renamed.eval"])


def test_a_log_without_samples_says_so(tmp_path):
    (tmp_path / "log.json").write_text(inspect_log(1, plan={}))
    with pytest.raises(InputError, match="no samples"):
        read_questions(tmp_path / "log.json")


def test_a_path_that_looks_like_a_url_is_a_local_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = inspect_log(1, samples=[sample(target="Paris")])
    Path(name := "memory::log[1].json.gz").write_bytes(gzip.compress(text.encode()))
    assert read_questions(name)[0].completion == "Paris"


def test_a_rubric_is_not_taken_for_an_answer_in_silence(read, caplog):
    read(sample(target="Mentions Paris.", scores={"model_graded_qa": {"value": "C"}}))
    assert "model_graded_qa" in caplog.text


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([scored(target="2")], "not the one choice"),
        ([scored(acc=1.0)], "not the one choice"),
        ([scored(acc=0.4)], "not the one choice"),
        ([written("[0, 1]")], "one answer or several"),
        ([scored(["red"])], "several choices"),
        ([scored("AB")], "lists no choices"),
        ([scored("AB", prompt="Which?\nA. red\nB. blue")], "choice B is no field"),
        ([scored(prompt="What?")], "does not show"),
        ([scored(), scored(doc={"question": "What?"})], "a different question"),
        ([scored(arguments={"gen_args_0": {"arg_0": "Text."}})], "perplexity"),
        ([written("def test(): ...", exact_match=None)], "exact match"),
        ([written("1", exact_match=1.0)], "may stand for a choice"),
        ([written("B", doc={"question": "Which?", "options": ["x", "y"]})], "may stand for"),
        ([{"configs": {}, "versions": {}, "n-shot": {}}], "--log_samples"),
        ([sample(), sample(epoch=2, input="What?")], "a different question"),
        ([sample(choices=["B", "A"], scores={"own": {"value": "C"}})], "letter or another's text"),
        ([sample(choices=["x", "y"], target=["A", "B"])], "2 answers"),
        (
            [sample(input=[{"role": "user", "content": [{"type": "image", "image": ""}]}])],
            "not text",
        ),
        ([sample(files=["flag.txt"])], "sandbox"),
    ],
)
def test_what_would_be_misread_is_refused(read, rows, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        read(*rows)
    assert "\n" not in str(refusal.value)
