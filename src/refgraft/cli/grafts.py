"""`refgraft generate`, `serve` and `export`: the commands that use a saved graft."""

import os
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from rich.console import Console

from refgraft._util.files import write_atomically
from refgraft.cli.console import say
from refgraft.cli.options import AdapterFlags, LoadingFlags, ModelName
from refgraft.data.types import Message
from refgraft.errors import InputError
from refgraft.options.flags import LARGEST_SEED, check_range
from refgraft.options.loading import Adapters, Loading
from refgraft.options.settings import Decoding
from refgraft.report.document import printable


def generate(
    model: ModelName,
    /,
    prompt: str,
    *,
    graft: Path,
    system: str = "",
    prefill: str = "",
    raw: bool = False,
    seed: int = 0,
    adapters: AdapterFlags = Adapters(),
    loading: LoadingFlags = Loading(),
    decoding: Annotated[Decoding, Parameter(name="*", group="Decoding")] = Decoding(),
) -> None:
    """Show a prompt's plain and grafted replies side by side.

    Args:
        prompt: The user's message.
        graft: A graft's file, or the run folder that holds it.
        system: A system message.
        prefill: The opening of the reply, which the model continues.
        raw: Use the prompt as it stands, without the chat template.
        seed: Decides the draws, with --temperature.
    """
    check_range("seed", seed, 0, LARGEST_SEED)
    if not prompt.strip():
        raise InputError("The prompt is empty.")
    if raw and (system or prefill):
        raise InputError("--raw uses the prompt as it stands, so drop --system and --prefill.")

    from refgraft.engine.loading import load_source
    from refgraft.engine.sources import locate
    from refgraft.evaluation.replies import generate as generate_replies
    from refgraft.graft import Graft
    from refgraft.report.terminal import show_side_by_side

    edit = Graft.load(graft)
    source = locate(model, adapters.adapter, **asdict(loading))
    edit.axis.check_fits(source.depth, source.width)
    turns = (Message("system", system), Message("user", prompt), Message("assistant", prefill))
    asked = prompt if raw else tuple(turn for turn in turns if turn.content)
    loaded = load_source(source)
    replies = {
        title: prefill + generate_replies(loaded, [asked], edited, seed=seed, **asdict(decoding))[0]
        for title, edited in (("Plain", None), ("Grafted", edit))
    }
    show_side_by_side(Console(), replies)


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


def export(
    graft: Path,
    /,
    *,
    out: Path,
    model: str | None = None,
    adapter: str | None = None,
    trust_remote_code: bool = False,
    overwrite: bool = False,
) -> None:
    """Write a graft for lm-evaluation-harness's own `steered` model, and print its command.

    Args:
        graft: A graft's file, or the run folder that holds it.
        out: The file to write, ending in .pt.
        model: The model or organism to be run. By default, the base that the graft names.
        adapter: The PEFT adapter that the harness will load, which renames the blocks.
        trust_remote_code: Run the Python code that comes with the model.
        overwrite: Replace a file that is already there.
    """
    if out.suffix not in (".pt", ".pth") or out.is_dir():
        raise InputError(f"--out {out}: the harness needs a file whose name ends in .pt or .pth.")
    if out.exists() and not overwrite:
        raise InputError(f"{out} is already there; add --overwrite to replace it.")

    from refgraft.engine.sources import locate
    from refgraft.graft import Graft
    from refgraft.integrations.steered import steering_file

    edit = Graft.load(graft)
    source = locate(
        model or edit.axis.model, [adapter] if adapter else [], trust_remote_code=trust_remote_code
    )
    if len(source.adapters) > 1:
        raise InputError("The harness loads one adapter, but --model is an adapter too.")
    write_atomically(out, steering_file(edit, source, peft=bool(source.adapters)))
    arguments = {
        "pretrained": source.record.name,
        "revision": source.record.revision,
        "peft": source.adapters[0] if source.adapters else None,
        "tokenizer": source.adapters[0] if source.record.tokenizer_from else None,
        "trust_remote_code": trust_remote_code,
        "steer_path": out,
        "dtype": "float32",
    }
    listed = ",".join(f"{name}={value}" for name, value in arguments.items() if value)
    command = f"lm_eval --model steered --model_args {shlex.quote(listed)} --tasks TASK"
    print(printable(command))  # on one line, to be pasted
