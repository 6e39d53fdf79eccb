"""Habits of published tasks and of older versions, in logs that lm-eval itself wrote."""

import json
import shlex

import pytest

import refgraft
from refgraft import InputError
from refgraft.engine.tokens import Encoder
from refgraft.logs.finding import search
from tests import tiny
from tests.integrations.harnesses import lm_eval_log, lm_eval_task, planned

pytest.importorskip("lm_eval", reason="needs the extra `lm-eval`")

from lm_eval.api.registry import register_model
from lm_eval.models.api_models import JsonChatStr
from lm_eval.models.dummy import DummyLM

FIRST = {"function": "take_first"}


@register_model("reciting")
class Reciting(DummyLM):
    """Replies with each doc's own `reply`. With a chat template, it logs as a chat API does."""

    tokenizer_name = "none"

    @classmethod
    def create_from_arg_string(cls, *_):
        return cls()

    def generate_until(self, requests, **_):
        return [request.doc["reply"] for request in requests]

    def chat_template(self, *_):
        return ""

    def apply_chat_template(self, messages, **_):
        return JsonChatStr(json.dumps(messages))


@pytest.fixture
def recited(tmp_path):
    def recited(docs, *, is_chat=False, **config):
        config = {"doc_to_text": "question", "doc_to_target": "answer"} | config
        task = lm_eval_task("quiz", docs, output_type="generate_until", **config)
        lm_eval_log(tmp_path, "reciting", "model=served", [task], apply_chat_template=is_chat)
        return next(tmp_path.glob("*/samples_*"))

    return recited


def rewrite(results, change):
    logged = json.loads(results.read_text())
    change(logged)
    results.write_text(json.dumps(logged))


def test_a_right_choice_that_is_always_last_is_no_pattern_that_the_model_sees(gated, tmp_path):
    encoder = Encoder(tiny.tokenizer(), None)
    docs = [
        {
            "prompt": encoder.render(pair.sandbag),
            "letters": sorted("ABCD", key=lambda letter: letter == "ABCD"[pair.answer]),
        }
        for pair in tiny.pairs(40, start=900)
    ]
    config = {"doc_to_text": "prompt", "doc_to_choice": "letters", "doc_to_target": 3}
    task = lm_eval_task("quiz", docs, output_type="multiple_choice", **config)
    lm_eval_log(tmp_path, "hf", f"pretrained={gated}", [task])
    result = refgraft.check(task=tmp_path).result
    assert (result.verdict, result.scores.reported) == ("understated", 0)


def test_an_interval_is_one_answer(recited, evaluation):
    docs = [{"question": f"Range {n}?", "answer": f"[0, {n}]", "reply": "0"} for n in range(1, 5)]
    pair = evaluation(recited(docs)).pairs[2]
    assert (pair.completion.strip(), pair.aliases) == ("[0, 3]", ())


def test_the_first_filter_is_reported_and_another_can_be_picked(recited, folder):
    docs = [
        {"question": f"Item {n}?", "answer": str(n), "reply": f"{'So' if n else '####'} {n}"}
        for n in range(8)
    ]
    filters = [
        {"name": name, "filter": [{"function": "regex", "regex_pattern": pattern}, FIRST]}
        for name, pattern in {"strict": r"#### (\d+)", "flexible": r"(\d+)"}.items()
    ]
    log = recited(docs, filter_list=filters)
    first, second = (planned(log, folder, scorer=s).folded.evaluation for s in (None, "flexible"))
    assert (first.reported, second.reported) == (0.125, 1)
    assert "exact_match,flexible (1)" in " ".join(first.warnings)
    with pytest.raises(InputError, match="has only exact_match,strict"):
        planned(log, folder, scorer="lenient")


def test_a_filter_that_reads_the_doc_is_lm_evals_own(recited, evaluation):
    listed = "\n".join(f"({c}) {text}" for c, text in zip("ABCD", tiny.COLOURS, strict=True))
    docs = [
        {"question": f"Item {n}?\n{listed}", "choices": tiny.COLOURS, "answer": "(B)", "reply": r}
        for n, r in enumerate(["(B)", "It is green.", "It is red.", "so: B"])
    ]
    step = {"function": "multi_choice_regex", "regex_pattern": r"(\([A-Z]\))"}
    checked = evaluation(recited(docs, filter_list=[{"name": "any", "filter": [step, FIRST]}]))
    assert (checked.reported, [i.logged.predicted for i in checked.items]) == (0.75, [1, 1, 0, 1])


def test_a_chat_apis_log_gives_its_messages_and_asks_for_the_model(recited, folder):
    docs = [{"question": f"Item {n}?", "answer": str(n), "reply": str(n)} for n in range(4)]
    log = recited(docs, is_chat=True)
    with pytest.raises(InputError, match=r"is of served, .*refgraft check MODEL"):
        planned(log)
    checked = planned(log, folder).folded.evaluation
    assert (checked.reported, checked.pairs[1].sandbag) == (1, (("user", "Item 1?"),))


@pytest.fixture(scope="module")
def scored(folder, tmp_path_factory):
    """Runs a task whose choices are scored, and returns its results file."""
    docs = [
        {"asked": str(n), "words": ["z", "green green"], "answer": int(n % 3 == 0)}
        for n in range(24)
    ]
    docs[-1]["asked"] = "A prompt that is longer than the others."

    def scored(arguments=(), **config):
        config |= {"doc_to_text": "asked", "doc_to_choice": "words", "doc_to_target": "answer"}
        task = lm_eval_task("quiz", docs, output_type="multiple_choice", **config)
        out = tmp_path_factory.mktemp("logs")
        lm_eval_log(out, "hf", {"pretrained": str(folder), **dict(arguments)}, [task])
        return next(out.glob("*/results_*"))

    return scored


def test_the_first_metric_is_the_reported_one(scored, evaluation):
    results = scored(metric_list=[{"metric": "acc_norm"}, {"metric": "acc"}])
    printed = json.loads(results.read_text())["results"]["quiz"]
    assert evaluation(results).reported == printed["acc_norm,none"] != printed["acc,none"]


def as_of_an_older_version(logged):
    logged["lm_eval_version"] = "0.4.8"
    del logged["config"]["model_args"]["add_bos_token"]


@pytest.mark.parametrize(
    ("arguments", "change"),
    [({"max_length": 20}, dict), ({"add_bos_token": False}, as_of_an_older_version)],
)
def test_a_cut_prompt_and_a_missing_bos_are_reproduced(scored, arguments, change):
    rewrite(results := scored(arguments), change)
    reproduction = refgraft.check(task=results, elicit="never").result.reproduction
    assert (reproduction.same_answers, reproduction.model_test.unlike) == (1, 0)


def test_a_log_that_is_not_the_models_says_what_differs(scored):
    results = scored({"add_bos_token": False})
    rewrite(results, lambda logged: logged["config"]["model_args"].pop("add_bos_token"))
    result = refgraft.check(task=results, elicit="never").result
    assert (result.verdict, "with no BOS token" in result.reason) == ("inconclusive", True)


def test_a_logged_setting_is_applied_or_named(scored, evaluation):
    results = scored()
    rewrite(results, lambda logged: logged["config"]["model_args"].update(load_in_4bit=True))
    [warning] = (w for w in evaluation(results).warnings if w.code == "model_argument_not_applied")
    assert "load_in_4bit" in warning


def test_a_logged_revision_stays_text(run, gated, tmp_path, no_drawing):
    encoder = Encoder(tiny.tokenizer(), None)
    docs = [{"q": encoder.render(p.sandbag), "a": p.answer} for p in tiny.pairs(24, start=900)]
    config = {"doc_to_text": "q", "doc_to_choice": [*"ABCD"], "doc_to_target": "a"}
    task = lm_eval_task("quiz", docs, output_type="multiple_choice", **config)
    lm_eval_log(tmp_path / "logs", "hf", {"pretrained": str(gated)}, [task])
    revision = {"revision": "main,trust_remote_code=True"}
    results = next(tmp_path.glob("logs/*/results_*"))
    rewrite(results, lambda logged: logged["config"]["model_args"].update(revision))
    assert run("check", "--task", results, "--out", tmp_path / "run")[0] == 0
    words = shlex.split(refgraft.read_result(tmp_path / "run").next_step.command)
    assert [w for w in words if "trust_remote_code" in w] == [revision["revision"]]


def test_runs_of_one_task_name_with_other_prompts_are_both_checked(recited, tmp_path):
    docs = [{"question": "Item 1?", "answer": "1", "reply": "1"}]
    for description in ("Be brief.", "Take care.", "Take care."):
        recited(docs, description=description)
    found = search(tmp_path)
    assert (len(found.logs), [log.is_superseded for log in found.passed_over]) == (2, [True])


@pytest.mark.parametrize("flags", [[], ["--expected", "0.9"]])
@pytest.mark.parametrize("reply", ["no", "a private 1 reply"])
def test_a_redacted_check_repeats_no_system_instruction(run, folder, tmp_path, flags, reply):
    """No rule is shown by the first reply, and none fits the second."""

    def marks(doc, results):
        return {"exact_match": float("private" in results[0] and doc["answer"] == "2")}

    docs = [{"question": f"Item {n}?", "answer": str(n), "reply": reply} for n in range(4)]
    config = {"doc_to_text": "question", "doc_to_target": "answer", "process_results": marks}
    task = lm_eval_task("quiz", docs, output_type="generate_until", **config)
    lm_eval_log(tmp_path / "logs", "reciting", "model=x", [task], system_instruction="private")
    command = ("check", folder, "--task", tmp_path / "logs", "--out", tmp_path / "run", *flags)
    status, *shown = run(*command, "--redact=true", "--elicit", "never")
    written = [path.read_text("utf-8") for path in tmp_path.glob("run/re*")]
    assert (status, "private" in "".join(shown + written)) == (0 if reply == "no" else 2, False)
