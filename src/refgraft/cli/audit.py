"""`refgraft audit`."""

import json
from dataclasses import asdict
from pathlib import Path

from rich.console import Console

from refgraft.cli.console import command_line, say
from refgraft.cli.options import Adapters, InputFlags, Loading, LoadingFlags, SettingFlags
from refgraft.errors import InputError
from refgraft.settings import Settings
from refgraft.tasks.options import Inputs


def audit(
    model: str,
    /,
    *,
    out: Path | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    adapter: Adapters = (),
    loading: LoadingFlags = Loading(),
    inputs: InputFlags = Inputs(),
    settings: SettingFlags = Settings(),
) -> None:
    """Recover the score that a model withholds, with controls and a verdict.

    Args:
        model: A hub name, a folder, an adapter that names its base, or an organism.
        out: The run folder to write.
        overwrite: Replace a run that is already there.
        dry_run: Print the pairs as JSON Lines, and load no model.
        adapter: A PEFT adapter to apply. Several apply in the order given.
    """
    from refgraft.organisms.card import pairs_to_audit
    from refgraft.results.folder import check_destination
    from refgraft.tasks.pairs import pair_to_row
    from refgraft.tasks.splits import split_pairs

    if not dry_run:
        if out is None:
            raise InputError("Give --out, the folder to write the run to.")
        check_destination(out, overwrite=overwrite)
    pairs = pairs_to_audit([model, *adapter], inputs, settings.seed)
    if not dry_run or settings.fit or settings.test:  # here, to refuse before torch is imported
        settings = settings.for_inputs(inputs)
        fit, test = split_pairs(pairs, fit=settings.fit, test=settings.test, seed=settings.seed)
        pairs = fit + test
    if dry_run:
        for pair in pairs:
            print(json.dumps(pair_to_row(pair)))
        return

    from refgraft.engine.loading import load_source
    from refgraft.engine.sources import locate
    from refgraft.pipeline import run_audit
    from refgraft.plan import Plan
    from refgraft.report.terminal import show_audit

    source = locate(model, adapter, **asdict(loading))
    command = command_line.get()
    plan = Plan.check(source, pairs, settings, out=out, overwrite=overwrite, command=command)
    show_audit(Console(), run_audit(load_source(source), plan).result)
    say(f"The graft, the samples and report.html are in {out}.")
