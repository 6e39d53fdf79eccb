"""Logs that lm-evaluation-harness itself wrote, read as evaluations and asked again."""

import json
import shutil

import datasets
import peft
import pytest

from refgraft import InputError
from refgraft.logs.finding import logs_named
from refgraft.logs.rules import _exact_match
from refgraft.options.inputs import Inputs
from refgraft.sources import load_pairs
from tests import tiny

pytest.importorskip("lm_eval", reason="needs the extra `lm-eval`")

from lm_eval import simple_evaluate
from lm_eval.api.metrics import exact_match_fn
from lm_eval.filters.extraction import RegexFilter
from lm_eval.loggers import EvaluationTracker
from lm_eval.tasks import TaskManager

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
    common = {
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(DOCS)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_target": "answer",
        "num_fewshot": 1,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        patch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)  # it takes seconds
        for style in ("plain", "chat"):
            tracker = EvaluationTracker(output_path=str(home / style))
            results = simple_evaluate(
                "hf",
                f"pretrained={folder},peft={home / 'adapter'}",
                tasks=[common | task | {"task": name} for name, task in TASKS.items()],
                task_manager=TaskManager(include_defaults=False),
                evaluation_tracker=tracker,
                apply_chat_template=style == "chat",
                device="cpu",
                batch_size=8,
                bootstrap_iters=0,
            )
            samples = results.pop("samples")
            tracker.save_results_aggregated(results, samples)
            for name in TASKS:
                tracker.save_results_samples(name, samples[name])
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
    with pytest.raises(InputError, match="doc 0: the task does not score several choices"):
        rewritten()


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


@pytest.mark.parametrize("pattern", [r"is (\w+)", r"(b)|\((\w)\)", r"\w\.?$"])
@pytest.mark.parametrize("options", [{}, {"ignore_case": True, "regexes_to_ignore": [r"\."]}])
def test_filters_and_matching_agree_with_the_harness(pattern, options):
    marks = []
    for reply in ("It is B.", "(B) or is C", "b", "", "is A, is B"):
        for group in (0, -1):
            step = {"regex_pattern": pattern, "group_select": group}
            [filtered] = RegexFilter(**step).apply([[reply]], [{}])
            marks.append(_exact_match(reply, "B", [step | {"function": "regex"}], **options))
            theirs = exact_match_fn(predictions=filtered, references=["B"], **options)
            assert marks[-1] == theirs["exact_match"]
    assert any(marks)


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
