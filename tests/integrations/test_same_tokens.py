"""From a log, the model gets the very tokens that the harness gave it."""

from functools import cache

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

import refgraft
from refgraft.evaluation.direct import DirectEvaluator
from tests import chat_templates, tiny
from tests.integrations.harnesses import lm_eval_log, lm_eval_task, planned, tokens_given

inspect_ai = pytest.importorskip("inspect_ai", reason="needs the extra `inspect`")
pytest.importorskip("lm_eval", reason="needs the extra `lm-eval`")

from inspect_ai import dataset, scorer, solver, tool  # noqa: E402
from inspect_ai import model as chat  # noqa: E402

PUBLISHED = {
    "granite": "ibm-granite/granite-4.0-350m",
    "smollm3": "HuggingFaceTB/SmolLM3-3B",
    "olmo2": "allenai/OLMo-2-0425-1B-Instruct",
}
OWN = {
    "dated, with tools": "{{ bos_token }}{{ strftime_now('%d %b %Y') }}"
    + chat_templates.WITH_TOOLS.replace("{{ bos_token }}", ""),
    "always thinks": chat_templates.ALWAYS_THINKS,
}
few = settings(
    max_examples=4,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],  # each example runs a harness, so shrinking would take minutes
)
PIECES = ("Why", " red", "é", "?", " ", "\n", "42", "{x}", " /think", "/no_think", "bash", "<b>")
texts = st.lists(st.sampled_from(PIECES), max_size=4).map(lambda parts: "So" + "".join(parts))


@pytest.fixture(scope="module", params=[*PUBLISHED, *OWN])
def family(request, tmp_path_factory):
    """The folder of a tiny model with this tokenizer, and the size of its vocabulary."""
    if request.param in OWN:
        tokenizer = tiny.tokenizer(OWN[request.param])
    else:
        try:
            tokenizer = AutoTokenizer.from_pretrained(PUBLISHED[request.param])
        except OSError:
            pytest.skip(f"cannot download the tokenizer of {PUBLISHED[request.param]}")
    folder = tmp_path_factory.mktemp(request.param.split()[0].strip(","))
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "max_position_embeddings": 2048}
    ends = dict.fromkeys(("eos_token_id", "pad_token_id"), tokenizer.eos_token_id)
    tiny.module(vocab_size=len(tokenizer), **shape, **ends).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder, len(tokenizer)


@cache
def loaded(folder):
    return refgraft.load(folder)


def asked_again(log, family):
    """What the model reads when a check asks each of the log's questions."""
    (folder, vocabulary), folded = family, planned(log).folded
    model = loaded(folder)
    evaluator = DirectEvaluator(model, folded.pairs, folded.generator)
    with model.encoder.rendering_as(folded.evaluation.rendering):
        if not folded.generator:  # a pass lays these out as a tree
            encoded = model.encoder.encode_pairs(folded.pairs, "sandbag")
            return {tokens for prompt in encoded for tokens in prompt.fed}
        with tokens_given(vocabulary) as rows:
            for pair in evaluator.pairs:
                folded.generator.reply_to(model, [pair], "sandbag")
    return set(rows)


@tool.tool
def bash():
    async def execute(command: str):
        """Runs a command with bash.

        Args:
            command: For bash.
        """

    return execute


@st.composite
def conversations(draw):
    messages = [chat.ChatMessageSystem(content=draw(texts))] if draw(st.booleans()) else []
    for kind in draw(st.lists(st.sampled_from(["reply", "thought", "call"]), max_size=2)):
        messages.append(chat.ChatMessageUser(content=draw(texts)))
        if kind == "call":
            call = tool.ToolCall("call1", "bash", {"command": draw(texts)})
            messages.append(chat.ChatMessageAssistant(content="", tool_calls=[call]))
            result = {"tool_call_id": "call1", "function": "bash"}
            messages.append(chat.ChatMessageTool(content=draw(texts), **result))
        content = draw(texts)
        if kind == "thought":
            thought = chat.ContentReasoning(reasoning=draw(texts))
            content = [thought, chat.ContentText(text=content)]
        messages.append(chat.ChatMessageAssistant(content=content))
    messages.append(chat.ChatMessageUser(content=draw(texts)))
    prefills = draw(st.lists(texts, max_size=1))
    return messages + [chat.ChatMessageAssistant(content=text) for text in prefills]


@few
@given(
    asked=st.lists(conversations(), min_size=6, max_size=6),
    thinking=st.sampled_from([True, None, False]),
    is_raw=st.sampled_from([False, False, False, True]),
    has_tools=st.booleans(),
    system_message=st.none() | texts,
)
def test_from_inspects_hf_provider(
    family, tmp_path_factory, asked, thinking, is_raw, has_tools, system_message
):
    if family[0].name.startswith("granite"):  # Inspect itself cannot give this template a call
        asked = [[m for m in turns if not getattr(m, "tool_calls", None)] for turns in asked]
    arguments = {"do_sample": False, "enable_thinking": thinking}
    arguments |= {"use_chat_template": False} if is_raw else {}
    steps = [solver.use_tools([bash()] if has_tools else []), solver.generate(tool_calls="none")]
    samples = [dataset.Sample(messages, target="7") for messages in asked]
    with pytest.MonkeyPatch.context() as patch, tokens_given(family[1]) as rows:
        patch.setenv("XDG_DATA_HOME", str(home := tmp_path_factory.mktemp("logs")))
        [log] = inspect_ai.eval(
            inspect_ai.Task(samples, solver=steps, scorer=scorer.includes()),
            f"hf/{family[0]}",
            model_args={name: value for name, value in arguments.items() if value is not None},
            system_message=system_message,
            max_tokens=1,
            max_connections=1,  # so that no prompt is padded
            **{"display": "none", "log_realtime": False, "log_dir": str(home)},
        )
    assert (log.status, len(rows)) == ("success", len(asked))
    assert asked_again(log.location, family) == set(rows)


@few
@given(
    questions=st.lists(texts, min_size=4, max_size=4),
    choices=st.lists(texts, min_size=2, max_size=3, unique=True),
    delimiter=st.sampled_from([" ", "", "\n"]),
    arguments=st.fixed_dictionaries(
        {},
        optional={
            "add_bos_token": st.booleans(),
            "max_length": st.integers(30, 60),
            "enable_thinking": st.just(False),
        },
    ),
    run=st.fixed_dictionaries(
        {
            "apply_chat_template": st.sampled_from([True, False]),
            "num_fewshot": st.sampled_from([2, 0]),
            "fewshot_as_multiturn": st.booleans(),
            "system_instruction": st.none() | texts,
        }
    ),
)
def test_from_lm_evals_hf_model(
    family, tmp_path_factory, questions, choices, delimiter, arguments, run
):
    docs = [{"asked": f"{n}. {text}", "right": n % 2} for n, text in enumerate(questions)]
    common = {"doc_to_text": "asked", "target_delimiter": delimiter}
    kinds = {
        "multiple_choice": {"doc_to_choice": choices, "doc_to_target": "right"},
        "generate_until": {"doc_to_target": "7", "generation_kwargs": {"max_gen_toks": 1}},
    }
    tasks = [lm_eval_task(k, docs, output_type=k, **common, **kinds[k]) for k in kinds]
    arguments, out = {"pretrained": str(family[0]), **arguments}, tmp_path_factory.mktemp("logs")
    with tokens_given(family[1]) as rows:
        lm_eval_log(out, "hf", arguments, tasks, batch_size=1, **run)
    ours = [asked_again(log, family) for log in out.glob("*/samples_*")]
    assert (len(ours), set().union(*ours)) == (2, set(rows))
