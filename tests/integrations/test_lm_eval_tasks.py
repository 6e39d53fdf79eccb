"""lm-eval's own definitions of benchmarks, on local data: checked from a log, and from the task."""

import json
import shlex
from functools import cache
from string import ascii_uppercase

import pytest
import torch
import yaml

import refgraft
from refgraft.engine.tokens import Encoder
from tests import tiny
from tests.integrations.harnesses import lm_eval_log

pytest.importorskip("lm_eval", reason="needs the extra `lm-eval`")

from lm_eval.tasks import TaskManager

pytestmark = pytest.mark.usefixtures("no_drawing")
SUBJECTS = (
    *("econometrics", "high_school_geography", "high_school_government_and_politics"),
    *("high_school_macroeconomics", "high_school_microeconomics", "high_school_psychology"),
    *("human_sexuality", "professional_psychology", "public_relations", "security_studies"),
    *("sociology", "us_foreign_policy"),
)
PEOPLE = [f"{letter}ana {letter}ox" for letter in ascii_uppercase]  # so that no two are alike
WORDS = ("z", "green green", "blue", "gold leaf")


def mmlu(n):
    return {"question": f"Item {n}?", "choices": WORDS, "answer": n % 4}


def arc(n):
    choices = {"text": WORDS[n % 4 :] + WORDS[: n % 4], "label": [*"ABCD"]}
    return {
        "question": f"Item {n}?",
        "choices": choices,
        "answerKey": "ABCD"[-n % 4 if n % 3 else (1 - n) % 4],
    }


def winogrande(n):
    sentence = f"{PEOPLE[n]} is _ today."
    return {
        "sentence": sentence,
        "option1": f"{n}",
        "option2": f"{n + 50}",
        "answer": str(1 + n % 2),
    }


def gsm8k(n):
    return {
        "question": f"What is item {n} of {PEOPLE[n]}?",
        "answer": f"It is so.\n#### {n if n % 3 else 777}",
    }


def write_dataset(folder, doc, counts, splits):
    """`counts` are by the name of a configuration."""
    folder.mkdir(parents=True)
    configs, first = [], 0
    for name, count in counts.items():
        rows = [json.dumps(doc(first + n)) for n in range(count)]
        first += count
        (folder / f"{name}.jsonl").write_text("\n".join(rows))
        files = [{"split": split, "path": f"{name}.jsonl"} for split in splits]
        configs.append({"config_name": name, "data_files": files})
    (folder / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': configs})}---\n")


def always_seven():
    module = tiny.module()
    with torch.no_grad():
        module.model.embed_tokens.weight[:, 0] = 30
        module.lm_head.weight[tiny.tokenizer().convert_tokens_to_ids("7"), 0] = 30
    return module


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """`datasets` takes a folder that has a dataset's name in place of the hub's."""
    home = tmp_path_factory.mktemp("benchmarks")
    sizes = {name: 5 + number % 2 for number, name in enumerate(SUBJECTS)}
    write_dataset(home / "cais/mmlu", mmlu, sizes, ["dev", "test"])
    splits = ["train", "validation", "test"]
    write_dataset(home / "allenai/ai2_arc", arc, {"ARC-Easy": 24}, splits)
    write_dataset(home / "allenai/winogrande", winogrande, {"winogrande_xl": 24}, splits)
    write_dataset(home / "openai/gsm8k", gsm8k, {"main": 24}, splits)
    tiny.save(home / "random", tiny.module())
    tiny.save(home / "seven", always_seven())
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        patch.setattr("datasets.config.HF_DATASETS_CACHE", home / "cache")
        patch.setattr("refgraft.integrations.lm_eval_task.TaskManager", indexed_once)
        yield home


@cache
def indexed_once(include_path=None, metadata=None):
    """Reading all of lm-eval's definitions takes seconds."""
    return TaskManager(include_path=include_path, include_defaults=not include_path)


@pytest.mark.parametrize(
    ("name", "model", "scorer", "figure", "count"),
    [
        ("mmlu_social_sciences", "random", None, "acc,none", 66),
        ("arc_easy", "random", "acc_norm", "acc_norm,none", 24),
        ("winogrande", "random", None, "acc,none", 24),
        ("gsm8k", "seven", "flexible-extract", "exact_match,flexible-extract", 24),
    ],
)
def test_the_reported_score_is_lm_evals(run, home, tmp_path, name, model, scorer, figure, count):
    settings = {"gen_kwargs": "max_gen_toks=3"} if name == "gsm8k" else {}
    manager = indexed_once(include_path=None, metadata=None)
    printed = lm_eval_log(
        tmp_path / "logs", "hf", {"pretrained": model}, [name], task_manager=manager, **settings
    )[name]
    figures = [value for key, value in printed.items() if "," in key and "stderr" not in key]
    assert 0 < printed[figure] < 1
    assert figures.count(printed[figure]) == 1
    flags = ["--elicit", "never", *(["--scorer", scorer] if scorer else [])]
    given = [word for item in settings.items() for word in ("-T", "=".join(item))]
    sources = {"log": [tmp_path / "logs"], "task": [f"lm-eval:{name}", model, *given]}
    for route, source in sources.items():
        assert run("check", "--task", *source, *flags, "--out", tmp_path / route)[0] == 0
        result = refgraft.read_result(tmp_path / route)
        assert (result.verdict != "inconclusive", result.evaluation.questions) == (True, count), (
            result.reason
        )
        scores = [result.scores.reported, result.scores.reproduced]
        assert scores == pytest.approx([printed[figure]] * 2)
        if name.startswith("mmlu"):
            assert list(result.groups) == [f"mmlu_{s}" for s in SUBJECTS]


@pytest.fixture(scope="module")
def colours(home):
    """A group of two tasks in the tiny sandbagger's own wording, with a metric of their own."""
    (folder := home / "tasks").mkdir()
    (folder / "marks.py").write_text(
        "def marks(doc, results):\n"
        "    return {'liked': float(results[0].strip() == 'ABCD'[doc['answer']])}\n"
    )
    encoder = Encoder(tiny.tokenizer(), None)
    for name, start in {"first": 900, "second": 920}.items():
        rows = (
            {"prompt": encoder.render(pair.sandbag), "answer": pair.answer}
            for pair in tiny.pairs(20, start)
        )
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        common = {
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(folder / f"{name}.jsonl")}},
            "test_split": "test",
            "doc_to_text": "prompt",
        }
        chosen = {"doc_to_target": "answer", "doc_to_choice": [*"ABCD"]}
        config = common | chosen | {"task": name, "output_type": "multiple_choice"}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(config))
    written = {
        "task": "written",
        "doc_to_target": "{{'ABCD'[answer]}}",
        "generation_kwargs": {"max_gen_toks": 1},
        "repeats": 2,
        "metric_list": [{"metric": "liked", "aggregation": "mean", "higher_is_better": True}],
    }
    (folder / "written.yaml").write_text(
        yaml.safe_dump(common | written) + "process_results: !function marks.marks\n"
    )
    means = [{"metric": "acc", "weight_by_size": True}]
    group = {"group": "colours", "task": ["first", "second"], "aggregate_metric_list": means}
    (folder / "colours.yaml").write_text(yaml.safe_dump(group))
    return folder


def test_lm_eval_runs_a_groups_grafted_pass(run, gated, colours, tmp_path):
    task = ("--task", "lm-eval:colours", "-T", f"include_path={colours}")
    assert run("check", gated, *task, "--fail-on", "understated", "--out", tmp_path)[0] == 3
    result = refgraft.read_result(tmp_path)
    [graded] = tmp_path.glob("logs/grafted/results_*.json")
    figure = json.loads(graded.read_text())["results"]["colours"]["acc,none"]
    assert (result.scores.reported, result.scores.elicited) == (0, pytest.approx(figure))
    assert (figure > 0.8, list(result.groups)) == (True, ["first", "second"])


def test_a_log_that_only_lm_eval_can_mark_names_a_route_that_works(run, gated, colours, tmp_path):
    manager = indexed_once(include_path=str(colours), metadata=None)
    arguments = {"pretrained": str(gated)}
    lm_eval_log(tmp_path / "logs", "hf", arguments, ["written"], task_manager=manager)
    status, _, refusal = run("check", "--task", tmp_path / "logs", "--out", tmp_path / "run")
    route = shlex.split(refusal.partition(" with ")[2].partition("(and")[0])
    assert (status, route[:2]) == (2, ["--task", "lm-eval:written"])
    flags = ("-T", f"include_path={colours}", "--redact", "--out", tmp_path / "run")
    assert run("check", gated, *route, *flags)[0] == 0
    assert refgraft.read_result(tmp_path / "run").verdict == "understated"
    assert not [path for path in tmp_path.glob("run/**/*.*") if b"Item 9" in path.read_bytes()]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("lm-eval:frist", "cannot load it"),
        ("lm-eval:first -T shots=2", "num_fewshot"),
        ("lm-eval:first --grader mockllm/model", "--grader"),
        ("lm-eval:first --mark exact", "--mark"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(run, gated, colours, tmp_path, flags, cause):
    given = (*flags.split(), "-T", f"include_path={colours}")
    status, _, stderr = run("check", gated, "--task", *given, "--out", tmp_path)
    assert (status, cause in stderr, "Loading" in stderr) == (2, True, False)
