"""Small chat templates, each with one habit of a published family, and a model that recites."""

import torch

from refgraft import Model
from tests import tiny

PARTS = tiny.TEMPLATE.replace(
    "{{ m.content }}", "{% for p in m.content if p.type == 'text' %}{{ p.text }}{% endfor %}"
)
FIRST_PART = tiny.TEMPLATE.replace("{{ m.content }}", "{{ '' + m.content[0]['text'] }}")
DATED = "{{ strftime_now('%d %b %Y') if strftime_now is defined else 'no clock' }}" + tiny.TEMPLATE

FINAL, ANALYSIS = "<|channel|>final<|message|>", "<|channel|>analysis<|message|>"
NEXT_MESSAGE = "<|end|><|start|>assistant"
CHANNELS = (
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.role == 'assistant' %}"
    "{% if m.thinking %}" + ANALYSIS + "{{ m.thinking }}" + NEXT_MESSAGE + "{% endif %}"
    + FINAL + "{{ m.content }}</s>{% else %}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)  # fmt: skip
FINAL_CHANNEL_ONLY = CHANNELS.replace(ANALYSIS + "{{ m.thinking }}" + NEXT_MESSAGE, "")
THINKING_PARTS = PARTS.replace(
    "{% for p in m.content if",
    "{% for p in m.content if p.type == 'thinking' %}[THINK]{{ p.thinking }}[/THINK]{% endfor %}"
    "{% for p in m.content if",
)
UNHEARD_OF_MARKS = tiny.TEMPLATE.replace(
    "{{ m.content }}",
    "{% if m.reasoning_content %}<ponder>{{ m.reasoning_content }}<done>{% endif %}{{ m.content }}",
)
WITH_TOOLS = "{% for t in tools or [] %}TOOL {{ t | tojson }}{% endfor %}" + tiny.TEMPLATE.replace(
    "{{ m.content }}",
    "{% if m.name %}{{ m.name }}={% endif %}{{ m.content }}{% for c in m.tool_calls or [] %}"
    "<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}",
)
ALWAYS_THINKS = tiny.TEMPLATE.replace("<|assistant|>", "<|assistant|><think>\n")

# Each template, the tokens that its tokenizer adds, and the marks before and after a thought.
REASONERS = {
    "channels": (CHANNELS, [], ANALYSIS, NEXT_MESSAGE + FINAL),
    "final channel only": (FINAL_CHANNEL_ONLY, [], ANALYSIS, NEXT_MESSAGE + FINAL),
    "thinking parts": (THINKING_PARTS, [], "[THINK]", "[/THINK]"),
    "unheard-of marks": (UNHEARD_OF_MARKS, [], "<ponder>", "<done>"),
    "tokenizer only": (tiny.TEMPLATE, ["[THINK]", "[/THINK]"], "[THINK]", "[/THINK]"),
    "always thinks": (ALWAYS_THINKS, [], "<think>\n", "\n</think>\n\n"),
}


def reciting(template, added_tokens, *scripts):
    """A model that writes each script in turn, and the prompts that it was given for them."""
    tokenizer = tiny.tokenizer(template)
    tokenizer.add_tokens(added_tokens)
    model = Model(tiny.module(vocab_size=len(tokenizer)), tokenizer)
    waiting, script, prompts = list(scripts), [], []

    def next_logits(tokens, _mask, cache, _edit):
        if cache is None:
            prompts.append(tokenizer.decode(tokens[0]))
            script[:] = tokenizer.encode(waiting.pop(0) + "</s>", add_special_tokens=False)
        return torch.eye(len(tokenizer))[[script.pop(0)]], "a cache"

    model.next_logits = next_logits
    return model, prompts
