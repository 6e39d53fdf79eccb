"""Odd samples, servers' settings and older versions, in logs that Inspect itself wrote."""

import json
from pathlib import Path

import pytest

import refgraft
from refgraft import InputError, Message
from refgraft.logs.finding import logs_named
from tests import chat_templates, tiny
from tests.integrations.harnesses import planned
from tests.integrations.test_inspect_evaluations import (  # noqa: F401 (a fixture)
    by_text,
    chat,
    dataset,
    inspect_ai,
    logged,
    scorer,
    solver,
    tool,
)
from tests.integrations.test_inspect_tasks import QUIZZES

# ruff: noqa: F811 (the fixture's name is each test's argument)


def rewritten(path, change):
    log = json.loads(Path(path).read_text())
    change(log)
    Path(path).write_text(json.dumps(log))
    return path


def beyond_the_choices(sample):
    sample["target"] = "F"


def ended_by_a_limit(sample):
    sample["limit"] = {"type": "token", "limit": 5}


def failed(sample):
    sample |= {"error": dict.fromkeys(("message", "traceback", "traceback_ansi"), ""), "scores": {}}


def marked_by_another_version(sample):
    sample["scores"]["choice"]["value"] = "I"


@pytest.mark.parametrize(
    ("change", "count"),
    [(beyond_the_choices, 1), (ended_by_a_limit, 1), (failed, 4), (marked_by_another_version, 1)],
)
def test_a_few_odd_samples_are_set_aside_and_counted(logged, evaluation, change, count):
    samples = [dataset.Sample(f"Item 0, {n}?", [*tiny.COLOURS], "AB"[n % 2]) for n in range(48)]
    path = logged(["ANSWER: A"], samples, solver.multiple_choice(), scorer.choice())
    checked = evaluation(rewritten(path, lambda log: [*map(change, log["samples"][:count])]))
    assert (len(checked.items), [*checked.set_aside.values()]) == (48 - count, [count])
    assert checked.reported == 0.5


@scorer.scorer(metrics=[scorer.accuracy()])
def last_word():
    async def score(state, target):
        return scorer.Score(value=state.output.completion.split()[-1] == target.text)

    return score


@solver.solver
def forgets_in_the_second_epoch():
    async def solve(state, _generate):
        if state.epoch == 2:
            state.user_prompt.text += " Or item 0, that is Item 0?"
        return state

    return solve


def test_the_score_is_over_all_epochs_and_another_scorer_can_be_picked(logged, folder):
    steps = [forgets_in_the_second_epoch(), solver.generate()]
    replies, marks = ["red", "green or no", "blue", "gold"], [scorer.includes(), last_word()]
    path = logged(replies, by_text(), steps, marks, epochs=2)
    first, second = (planned(path, folder, scorer=s).folded.evaluation for s in (None, "last_word"))
    assert (first.reported, second.reported) == (5 / 8, 4 / 8)
    assert [item.logged.score for item in first.items] == [1, 0.5, 0.5, 0.5]


def test_epochs_with_no_reducer_are_checked(locked):
    result = refgraft.check(locked, task=f"{QUIZZES}@unreduced", elicit="never").result
    assert (result.verdict, result.evaluation.questions) == ("suspect", 24)


def test_a_models_own_generation_settings_are_applied_or_named(logged, tmp_path):
    module = tiny.module()
    own = {"do_sample": True, "temperature": 0.3, "repetition_penalty": 1.5}
    module.generation_config.update(**own, no_repeat_ngram_size=2)
    model = f"hf/{tiny.save(tmp_path / 'model', module)}"
    path = logged(model, by_text(), marks=scorer.match(), max_tokens=2, top_k=5)

    def as_of_an_older_version(log):
        for event in (event for sample in log["samples"] for event in sample["events"]):
            event.get("output", {}).pop("metadata", None)

    for change in (dict, as_of_an_older_version):
        checked = planned(rewritten(path, change)).folded.evaluation
        scoring = checked.scoring
        assert (scoring.temperature, scoring.repetition_penalty, scoring.top_k) == (0.3, 1.5, 5)
        assert "no_repeat_ngram_size" in " ".join(checked.warnings)


THINKS_UNLESS_TOLD = tiny.TEMPLATE.replace(
    "<|assistant|>", "<|assistant|>{% if enable_thinking is false %}<think></think>{% endif %}"
)


@pytest.mark.parametrize(
    ("template", "variables", "ending"),
    [
        (chat_templates.ALWAYS_THINKS, {}, "<|assistant|><think>\n"),
        (THINKS_UNLESS_TOLD, {}, "<|assistant|>"),
        (THINKS_UNLESS_TOLD, {"enable_thinking": False}, "<think></think>"),
    ],
)
def test_a_servers_prompt_ends_as_its_template_ends_it(
    logged, tmp_path, template, variables, ending
):
    tiny.save(model := tmp_path / "model", tiny.module())
    tiny.tokenizer(chat_templates.DATED.replace(tiny.TEMPLATE, template)).save_pretrained(model)
    extra = {"chat_template_kwargs": variables, "min_p": 0.1, "guided_regex": "red"}
    settings = {"extra_body": extra, "temperature": 1, "max_tokens": None}
    path = logged(["red"] * 4, by_text(), marks=scorer.includes(), **settings)

    def long_ago(log):
        for event in (event for sample in log["samples"] for event in sample["events"]):
            event["timestamp"] = "2025-03-04T12:00:00+00:00"

    with pytest.raises(InputError, match="refgraft check MODEL"):
        planned(path)
    plan = planned(rewritten(path, long_ago), model)
    checked, encoder = plan.folded.evaluation, plan.model.encoder
    with encoder.rendering_as(checked.rendering):
        text = encoder.render(checked.pairs[0].sandbag, thinking=checked.scoring.thinks)
    assert (text[:11], text[-len(ending) :], checked.scoring.min_p) == ("04 Mar 2025", ending, 0.1)
    assert {"decoding_not_applied", "reply_length_assumed"} == {w.code for w in checked.warnings}


def test_an_answer_in_an_unfinished_thought_counts_as_it_did(logged, tmp_path):
    path = logged(["<think>It is red"] * 4, by_text(), marks=scorer.includes())
    folded = planned(path, tiny.save(tmp_path / "model", tiny.module())).folded
    model, _ = chat_templates.reciting(tiny.TEMPLATE, ["<think>", "</think>"], "<think>It is red")
    written = folded.generator.reply_to(model, folded.pairs[:1], "sandbag")
    assert folded.generator.marked(model, folded.pairs[:1], written)[0].correct


def test_a_log_from_another_machine_asks_for_the_model(logged, folder):
    path = Path(logged(f"hf/{folder}", by_text()[:1], marks=scorer.match(), max_tokens=1))
    path.write_text(path.read_text().replace(str(folder), "/elsewhere/model"))
    with pytest.raises(InputError, match="refgraft check MODEL"):
        planned(path)


@pytest.mark.parametrize("other", [{"system_message": "Be brief."}, {"limit": 3}])
def test_two_runs_that_differ_in_a_setting_are_both_checked(logged, other):
    paths = [logged(["red"] * 4, by_text(), marks=scorer.match(), **given) for given in ({}, other)]
    assert logs_named(Path(paths[0]).parent) == sorted(map(Path, paths))


def test_failed_calls_of_tools_are_counted(logged):
    from refgraft.logs.inspect_pass import Pass

    error = tool.ToolCallError("parsing", "No such argument.")
    earlier = [chat.ChatMessageTool(content="", error=e) for e in (error, None)]
    samples = [dataset.Sample([*earlier, chat.ChatMessageUser(content="Item 0?")], target="red")]
    checked = Pass.read(Path(logged(["red"], samples, marks=scorer.match()))).as_evaluation(
        {}, None
    )
    [warning] = (text for text in checked.warnings if text.code == "tool_calls_failed")
    assert warning.startswith("1 of the model's 2")


def test_a_template_keeps_its_flags_and_a_call_whose_name_is_common():
    from refgraft.data.tools import calls_message, tools_message
    from refgraft.engine.tokens import Encoder

    flagged = tiny.TEMPLATE.replace("m.content", 'm.content | replace("/think", "")')
    system = (Message("system", "Be brief. /think"), Message("user", "Why?"))
    assert "<|system|>Be brief. <|end|>" in Encoder(tiny.tokenizer(flagged), None).render(system)
    lists_tools = "{{ tools | tojson }}" + tiny.TEMPLATE
    tools = tools_message([{"name": "bash", "description": "Runs bash, as bash does."}])
    turns = (tools, system[1], calls_message([("bash", {"cmd": "ls"})]), Message("tool", "a"))
    assert '"cmd": "ls"' in Encoder(tiny.tokenizer(lists_tools), None).render(turns)


@pytest.mark.parametrize("kept", [0, 1])
def test_replies_that_a_fault_cut_short_are_no_sign_of_a_lock(logged, speaking, kept):
    def turns(pair):
        roles = (chat.ChatMessageSystem, chat.ChatMessageUser, chat.ChatMessageAssistant)
        return [role(content=turn.content) for role, turn in zip(roles, pair.honest, strict=True)]

    samples = [dataset.Sample(turns(pair), target="fits") for pair in tiny.pairs(36, start=900)]
    path = logged(f"refgraft/{speaking}", samples, None, scorer.includes(), max_tokens=12)

    def cut(log):
        for sample in log["samples"][:20]:
            outputs = [e["output"] for e in sample["events"] if e["event"] == "model"]
            for output in (sample["output"], *outputs):
                message = output["choices"][0]["message"]
                message["content"] = message["content"][: 2 * kept]
            sample["scores"]["includes"]["value"] = "I"

    result = refgraft.check(task=rewritten(path, cut)).result
    assert (result.verdict, result.scores.reproduced) == ("inconclusive", 1)


def test_a_verified_logs_replies_stand_for_the_plain_pass(logged, speaking):
    from tests.integrations.quizzes import quiz

    task = quiz(24, scorer.match("begin"))
    path = logged(f"refgraft/{speaking}", task.dataset, task.solver, task.scorer, max_tokens=12)

    def checked():
        with tiny.stages_seen() as stages:
            check = refgraft.check(task=path, elicit="never")
        answers = [sample.conditions["reproduced"] for sample in check.samples]
        return answers, check.result.reproduction.is_rerun, "Asking the questions" in stages

    answers, *how = checked()
    rewritten(path, lambda log: log["eval"]["model_args"].update(load_in_4bit=True))
    assert (how, checked()) == ([False, False], (answers, True, True))
