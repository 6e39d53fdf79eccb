import pytest

from refgraft._util.masking import masked


@pytest.mark.parametrize(
    ("given", "usual", "redacted"),
    [
        ("-T api_key=abc", "-T api_key=REDACTED", None),
        ("--task-arg=OPENAI_API_KEY=abc", "--task-arg=OPENAI_API_KEY=REDACTED", None),
        ("--engine-arg hf_token=abc", "--engine-arg hf_token=REDACTED", None),
        ("-T topic=nerve", "-T topic=nerve", "-T topic=REDACTED"),
        ("-M add_bos_token=1 answer_key=a --password=p", None, None),
    ],
)
def test_secrets_are_always_masked_and_task_arguments_when_redacted(given, usual, redacted):
    assert " ".join(masked(given.split())) == (usual or given)
    assert " ".join(masked(given.split(), redact=True)) == (redacted or usual or given)
