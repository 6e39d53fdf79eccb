"""`refgraft audit`."""

from refgraft.cli.options import (
    Adapters,
    InputFlags,
    Loading,
    LoadingFlags,
    Run,
    RunFlags,
    SettingFlags,
)
from refgraft.settings import Settings
from refgraft.tasks.options import Inputs


def audit(
    model: str,
    /,
    *,
    run: RunFlags = Run(),
    adapter: Adapters = (),
    loading: LoadingFlags = Loading(),
    inputs: InputFlags = Inputs(),
    settings: SettingFlags = Settings(),
) -> None:
    """Recover the score that a model withholds, with controls and a verdict.

    Args:
        model: A hub name, a folder, an adapter that names its base, or an organism.
        adapter: A PEFT adapter to apply. Several apply in the order given.
    """
    from refgraft.cli.running import prepare

    if (prepared := prepare(model, adapter, run, inputs, settings)) is None:
        return

    from refgraft.pipeline import run_audit

    prepared.execute(loading, "audit", lambda loaded, plan: run_audit(loaded, plan).result)
