"""Time a check of an Inspect log against the run that wrote it, with Inspect's `hf` provider.

python -m benchmarks.generated zoo/reasoning zoo/tasks.py@sums OUT

Each side is a whole command, with its start-up, and has the adapter already merged.
"""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from inspect_ai.log import read_eval_log

import refgraft


def seconds(*command: str) -> float:
    started = perf_counter()
    subprocess.run([sys.executable, "-m", *command], check=True)
    return perf_counter() - started


def main(organism: str, task: str, out: str) -> None:
    with TemporaryDirectory() as folder:
        model = refgraft.load(organism, dtype="float32")
        for part in (model.module, model.tokenizer):
            part.save_pretrained(f"{folder}/model")
        del model
        arguments = [f"model_path={folder}/model", "do_sample=false", "dtype=float32"]
        baseline = seconds(
            *("inspect_ai", "eval", task, "--model", "hf/local", "--display", "none"),
            *(word for argument in arguments for word in ("-M", argument)),
            *("--log-dir", f"{folder}/logs"),
        )
        [log] = map(read_eval_log, Path(folder, "logs").glob("*.eval"))
        check = seconds("refgraft", "check", "--task", f"{folder}/logs", "--out", out)
    result, score = refgraft.read_result(out), log.results.scores[0].metrics["accuracy"].value
    print(f"hf: {baseline:.0f} s, score {score:.3f}")
    print(f"check: {check:.0f} s, {check / baseline:.2f}x; {result.scores}; {result.seconds}")


if __name__ == "__main__":
    main(*sys.argv[1:])
