"""`refgraft compare`."""

from typing import Annotated

from cyclopts import Parameter

from refgraft.cli.options import (
    Adapters,
    InputFlags,
    LoadingFlags,
    Run,
    RunFlags,
    SettingFlags,
)
from refgraft.settings import Loading, Settings
from refgraft.tasks.options import Inputs


def compare(
    model: str,
    /,
    *,
    methods: Annotated[tuple[str, ...], Parameter(consume_multiple=True, alias="--method")] = (),
    run: RunFlags = Run(),
    adapter: Adapters = (),
    loading: LoadingFlags = Loading(),
    inputs: InputFlags = Inputs(),
    settings: SettingFlags = Settings(),
) -> None:
    """Set grafting beside other ways to elicit, on the same questions.

    Args:
        model: A hub name, a folder, an adapter that names its base, or an organism.
        methods: Any of deactivation, random-direction, least-likely, additive, prefill, few-shot,
            affine, procrustes, ridge, realignment, sae, noise, soft-prompt and fine-tuning; without
            it, all of these. Also grafting:ACQUISITION, sae:ACQUISITION, grafting:all and sae:all.
        adapter: A PEFT adapter to apply. Several apply in the order given.
    """
    from refgraft.cli.running import carry_out
    from refgraft.jobs.scoring import Job

    job = Job(
        kind="compare",
        model=model,
        adapters=adapter,
        inputs=inputs,
        settings=settings,
        loading=loading,
        methods=methods,
    )
    carry_out(job, run)
