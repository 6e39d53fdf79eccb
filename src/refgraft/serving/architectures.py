"""The architectures whose block outputs can be read in vLLM."""

from refgraft.errors import InputError

# Their blocks return (hidden, residual), and the sum is what transformers' block returns. Others
# may return the same pair with another meaning, so each is compared with transformers in a test.
ARCHITECTURES = (
    "Gemma2ForCausalLM",
    "Gemma3ForCausalLM",
    "Gemma3ForConditionalGeneration",
    "LlamaForCausalLM",
    "MistralForCausalLM",
    "MixtralForCausalLM",
    "Phi3ForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
    "Qwen3MoeForCausalLM",
)


def require_readable(architecture: str) -> None:
    if architecture not in ARCHITECTURES:
        raise InputError(
            f"{architecture} cannot be grafted in vLLM, because refgraft cannot read its blocks' "
            f"outputs there. It can read {', '.join(ARCHITECTURES)}."
        )
