import pytest

from refgraft._util.masking import masked, secrets_in, without_secrets


@pytest.mark.parametrize(
    ("given", "usual", "redacted"),
    [
        ("-T api_key=abc", "-T api_key=REDACTED", None),
        ("--task-arg=OPENAI_API_KEY=abc", "--task-arg=OPENAI_API_KEY=REDACTED", None),
        ("--engine-arg hf_token=abc", "--engine-arg hf_token=REDACTED", None),
        ("-Tgrader_token=abc", "-Tgrader_token=REDACTED", None),
        ('-T judge={"openai_key":"abcdef"}', "-T judge=REDACTED", None),
        ("-Ttopic=nerve", "-Ttopic=nerve", "-Ttopic=REDACTED"),
        ("-T topic=nerve", "-T topic=nerve", "-T topic=REDACTED"),
        ("-M add_bos_token=1 think_end_token=done answer_key=a --password=p", None, None),
    ],
)
def test_secrets_are_always_masked_and_task_arguments_when_redacted(given, usual, redacted):
    assert " ".join(masked(given.split())) == (usual or given)
    assert " ".join(masked(given.split(), redact=True)) == (redacted or usual or given)


def test_a_secret_is_found_at_any_depth():
    arguments = {"judge": {"HF_API_TOKEN": "abcdef"}, "password": 123456, "count": 123}
    hidden = {"judge": {"HF_API_TOKEN": "REDACTED"}, "password": "REDACTED", "count": 123}
    assert without_secrets(arguments, secrets_in(arguments)) == hidden
