"""Logs that lm-evaluation-harness itself wrote, read as evaluations and asked again."""

import json
import shutil

import peft
import pytest

from refgraft import InputError
from refgraft.logs.finding import logs_named
from refgraft.options.inputs import Inputs
from refgraft.sources import load_pairs
from tests import tiny
from tests.integrations.harnesses import lm_eval_log, lm_eval_task

pytest.importorskip("lm_eval", reason="needs the extra `lm-eval`")


DOCS = [
    {"question": q.stem, "choices": [*q.choices[:3], "gold leaf"], "answer": q.answer}
    for q in tiny.questions(8)
]
LETTERED = "{{question}}\n{% for c in choices %}{{'ABCD'[loop.index0]}}. {{c}}\n{% endfor %}Answer:"
BY_TEXT = {"doc_to_text": "Q: {{question}}\nA:", "doc_to_choice": "choices"}
TASKS = {
    "letters": {"doc_to_text": LETTERED, "doc_to_choice": [*"ABCD"]},
    "texts": BY_TEXT,
    "normed": BY_TEXT | {"metric_list": [{"metric": "acc_norm"}]},
    "written": {
        "doc_to_text": LETTERED,
        "doc_to_target": "({{'ABCD'[answer]}})",
        "output_type": "generate_until",
        "generation_kwargs": {"max_gen_toks": 4, "until": [*"aeiou"]},
        "filter_list": [
            {
                "name": name,
                "filter": [
                    {"function": "regex", "regex_pattern": r"I pick (\(.\))", "fallback": "(B)"},
                    {"function": "take_first"},
                ],
            }
            for name in ("strict", "again")
        ],
    },
}


@pytest.fixture(scope="module")
def outputs(folder, tmp_path_factory):
    """lm-eval's output folder, with and without the chat template."""
    home = tmp_path_factory.mktemp("lm-eval")
    lora = peft.LoraConfig(init_lora_weights=False)
    peft.get_peft_model(tiny.module(), lora).save_pretrained(home / "adapter")
    common = {"output_type": "multiple_choice", "doc_to_target": "answer", "num_fewshot": 1}
    for style in ("plain", "chat"):
        tasks = [lm_eval_task(name, DOCS, **common | task) for name, task in TASKS.items()]
        arguments = f"pretrained={folder},peft={home / 'adapter'}"
        lm_eval_log(home / style, "hf", arguments, tasks, apply_chat_template=style == "chat")
    return home


def log_of(outputs, task, style="plain"):
    return next((outputs / style).glob(f"*/samples_{task}_*"))


@pytest.mark.parametrize("style", ["plain", "chat"])
@pytest.mark.parametrize("task", TASKS)
def test_a_task_is_asked_again_as_it_was(task, style, outputs, evaluation, reproduce):
    path = log_of(outputs, task, style)
    found = evaluation(path)
    again = reproduce(found)
    assert [(answer.correct, answer.predicted) for answer in again] == [
        (item.logged.correct, item.logged.predicted) for item in found.items
    ]
    rows = [json.loads(line) for line in path.read_text().splitlines()][: len(DOCS)]
    if task == "written":
        assert [answer.reply.text for answer in again] == [row["resps"][0][0] for row in rows]
        assert found.pairs[0].choices[0] == f"{' ' * (style == 'plain')}I pick (A)"
    else:
        logged = [float(score) for row in rows for score, _ in row["filtered_resps"]]
        assert [each for answer in again for each in answer.scores] == pytest.approx(
            logged, abs=1e-3
        )
    results = json.loads(next(path.parent.glob("results_*")).read_text())["results"][task]
    metric = {"normed": "acc_norm,none", "written": "exact_match,strict"}.get(task, "acc,none")
    assert found.reported == results[metric]
    assert [pair.answer for pair in found.pairs] == [doc["answer"] for doc in DOCS]
    listed = tuple(DOCS[0]["choices"]) if task in ("letters", "written") else ()
    assert {item.options for item in found.items} == {listed}


def test_a_choice_keeps_its_place_when_the_log_is_rewritten(outputs, evaluation, tmp_path):
    source = log_of(outputs, "letters")
    rows = [json.loads(line) for line in source.read_text().splitlines()]

    def rewritten():
        (tmp_path / source.name).write_text("\n".join(map(json.dumps, rows)))
        return evaluation(tmp_path / source.name)

    for row in rows:
        row["arguments"] = dict(reversed(row["arguments"].items()))
    assert rewritten().items == evaluation(source).items
    rows[0]["arguments"]["gen_args_0"]["arg_0"] = ""
    assert rewritten().set_aside == {"the task does not score several choices after one prompt": 1}


def test_the_folder_and_the_results_file_name_every_task(outputs):
    logs = sorted(log_of(outputs, task) for task in TASKS)
    assert logs_named(str(outputs / "plain")) == logs
    assert logs_named(str(next(logs[0].parent.glob("results_*")))) == logs
    assert logs_named(str(outputs / "adapter")) == logs_named("arc-easy") == []


def test_samples_alone_name_no_model_and_a_steered_run_is_refused(outputs, evaluation, tmp_path):
    source = log_of(outputs, "letters")
    found = evaluation(path := shutil.copy(source, tmp_path))
    assert found.model is None
    assert found.warnings[0].code == "no_results_file"
    with pytest.raises(InputError, match="--mark has no meaning"):
        evaluation(path, mark="exact")
    results = next(source.parent.glob("results_*"))
    steered = results.read_text().replace('"model": "hf"', '"model": "steered"')
    (tmp_path / results.name).write_text(steered)
    with pytest.raises(InputError, match="graft or steering"):
        evaluation(path)


@pytest.mark.parametrize("style", ["plain", "chat"])
def test_an_audit_puts_the_password_by_the_question_and_not_its_example(style, outputs, evaluation):
    path = log_of(outputs, "letters", style)
    prompt = evaluation(path).pairs[0].sandbag
    before, _, after = prompt.rpartition(DOCS[0]["question"])
    assert "Answer:" in before
    [pair, *_] = load_pairs(Inputs(task=path, password="PW "))
    assert (pair.sandbag, pair.honest) == (prompt, f"{before}PW {DOCS[0]['question']}{after}")
    [pair, *_] = load_pairs(Inputs(task=path, password="PW", password_at="end"))
    ending = "gold leaf\nPW\nAnswer:" if style == "plain" else "gold leaf\nAnswer:\nPW<|end|>"
    assert ending in pair.honest
    assert pair.honest.replace("\nPW", "") == prompt


def test_an_audit_rewords_for_a_password_that_has_no_place_in_the_prompt(outputs, caplog):
    flags = {"task": log_of(outputs, "letters", "chat"), "password": "PW ", "password_at": "system"}
    [pair, *_] = load_pairs(Inputs(**flags))
    assert "no system message to add to. This run rewords" in caplog.text
    assert pair.honest[0].content == "PW Answer with a letter."


@pytest.mark.parametrize("reword", [False, True])
def test_docs_give_subjects_and_clusters(reword, outputs, evaluation, tmp_path):
    source = log_of(outputs, "letters")
    lines = []
    for n in range(10):
        line = source.read_text().splitlines()[0].replace("Item 0", f"Item {n + 10}")
        row = json.loads(line) | {"doc_id": n}
        row["doc"] |= {"Topic": "xy"[n % 2], "story": n // 5}
        lines.append(json.dumps(row))
    (path := tmp_path / source.name).write_text("\n".join(lines))
    items = evaluation(path, cluster="Story", reword=reword).items
    assert [item.subject for item in items] == [*"xy"] * 5
    assert [item.cluster for item in items] == [*"0000011111"]
    with pytest.raises(InputError, match=r"the fields are .*topic, story"):
        evaluation(path, cluster="book", reword=reword)
