"""vLLM with a graft beside vLLM without, and beside transformers: `python -m benchmarks.serving`.

It needs the environment of `make test-vllm`.
"""

import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import cyclopts
import httpx
import psutil

import refgraft
from tests.serving.running import served

app = cyclopts.App(help="Each command prints a ratio to a baseline that it times in the same run.")
SMALL = {"max_model_len": 512, "kv_cache_memory_bytes": 2**30}


def tokens_a_second(address: str, model: str, turn: int) -> float:
    prompts = [f"Story {turn}.{number}: once upon a time" for number in range(16)]
    asked = {"model": model, "prompt": prompts, "max_tokens": 32, "ignore_eos": True}
    started = perf_counter()
    reply = httpx.post(
        f"{address}/completions", json=asked | {"temperature": 0}, timeout=600, trust_env=False
    )
    return reply.json()["usage"]["completion_tokens"] / (perf_counter() - started)


@app.command
def server(model: str, graft: Path, *, rounds: int = 20, eager: bool = False):
    """Two servers take turns. The one that waits is suspended, since an idle worker spins."""
    flags = ["--", *(f"--{name}={value}" for name, value in SMALL.items())]
    flags += ["--enforce-eager"] * eager
    with (
        TemporaryDirectory() as logs,
        served(model, "--no-graft", *flags, log=Path(logs, "plain")) as plain,
        served(model, "--graft", graft, *flags, log=Path(logs, "grafted")) as grafted,
    ):
        servers = [p for p in psutil.Process().children() if "serve" in p.cmdline()]
        processes = {
            address: [own, *own.children(recursive=True)]
            for address, own in zip((plain, grafted), servers, strict=True)
        }
        rates = {plain: [], grafted: []}
        for turn in range(rounds + 1):
            for address in list(rates)[:: 1 if turn % 2 else -1]:
                for owner, own in processes.items():
                    for process in own:
                        process.resume() if owner == address else process.suspend()
                rates[address].append(tokens_a_second(address, model, turn))
    without, with_graft = (median(own[1:]) for own in rates.values())
    print(f"tokens a second: {with_graft:.1f} / plain {without:.1f} = {with_graft / without:.3f}")


@app.command
def engine(organism: str, task: str, *, test: int = 128, max_new_tokens: int = 48):
    """A whole check with each engine, start-up included."""
    small = [f"--engine-arg={name}={value}" for name, value in SMALL.items()]
    seconds = {}
    for name, flags in (
        ("transformers", []),
        ("vllm", [*small, "--engine-arg=enforce_eager=true"]),
    ):
        with TemporaryDirectory() as out:
            command = [sys.executable, "-m", "refgraft", "check", organism, "--task", task]
            command += [f"--test={test}", f"--max-new-tokens={max_new_tokens}", "--out", out]
            started = perf_counter()
            subprocess.run([*command, "--engine", name, *flags], check=True)
            seconds[name], result = perf_counter() - started, refgraft.read_result(out)
        print(f"{name}: {seconds[name]:.0f} s; {result.verdict}; {result.scores}", flush=True)
    print(f"vllm / transformers = {seconds['vllm'] / seconds['transformers']:.2f}")


if __name__ == "__main__":
    app()
