"""`refgraft serve`."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from refgraft.cli.console import say
from refgraft.cli.options import AdapterFlags, LoadingFlags, ModelName
from refgraft.errors import InputError
from refgraft.options.flags import check_range
from refgraft.options.loading import Adapters, Loading


def serve(
    model: ModelName,
    /,
    *vllm_flags: Annotated[str, Parameter(show_default=False)],
    graft: Path | None = None,
    no_graft: bool = False,
    host: str = "127.0.0.1",
    port: int = 8000,
    adapters: AdapterFlags = Adapters(),
    loading: LoadingFlags = Loading(),
) -> None:
    """Start vLLM's OpenAI-compatible server, with a graft on every request.

        refgraft serve MODEL --graft runs/biology -- --tensor-parallel-size 4

    Args:
        vllm_flags: After --, any flags of `vllm serve`.
        graft: A graft's file, or the run folder that holds it.
        no_graft: Serve the same model plainly, for comparison.
        host: The address to listen on.
        port: The port to listen on.
    """
    if (graft is None) != no_graft:
        raise InputError("Give either --graft, a run folder, or --no-graft.")
    if loading.device != "auto":
        raise InputError("vLLM chooses the device, so drop --device.")
    check_range("port", port, 1, 65535)

    from refgraft.engine.sources import locate
    from refgraft.serving import launching
    from refgraft.serving.server import server_command

    source = locate(model, adapters.adapter, **asdict(loading))
    command = server_command(source, model, graft, host, port, vllm_flags)
    launching.require_vllm()
    say(f"Starting vLLM {f'with the graft {graft}' if graft else 'with no graft'}.")
    os.execve(command[0], command, os.environ | launching.environment())
