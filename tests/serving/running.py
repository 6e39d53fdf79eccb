"""Tiny models for vLLM, and real servers on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import httpx
import torch
from peft import LoraConfig, get_peft_model

from refgraft.axis import Axis
from refgraft.graft import Graft
from tests import tiny

# vLLM's CPU attention has no kernel for smaller heads.
SHAPE = {"head_dim": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
SMALL = {"max_model_len": 256, "kv_cache_memory_bytes": 2**26}
SMALL_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
TOKENS = tiny.tokenizer().encode(" ".join(q.stem for q in tiny.questions(20)))[:150]


def graft_at(*layers, depth=tiny.DEPTH, width=tiny.WIDTH):
    """Strong enough to change every prediction of a random model."""
    honest = torch.randn(depth, width, generator=torch.Generator().manual_seed(sum(layers)))
    return Graft(Axis.between(3 * honest, 0 * honest, tuple(range(depth)), "tiny", depth), layers)


def adapted(folder, base=None, **config):
    lora = LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False, **config)
    module = get_peft_model(tiny.module(**SHAPE), lora).eval()
    module.active_peft_config.base_model_name_or_path = base and str(base)
    module.save_pretrained(folder)
    return module


def log_probs_in_transformers(module, graft=None):
    tokens = torch.tensor(TOKENS)
    with torch.no_grad(), (graft or graft_at()).apply(module):
        log_probs = module(tokens[None]).logits[0, :-1].float().log_softmax(-1)
    return log_probs.gather(1, tokens[1:, None])[:, 0].tolist()


def log_probs_from_server(address, model):
    asked = {"model": str(model), "prompt": TOKENS, "max_tokens": 1, "echo": True, "logprobs": 0}
    reply = httpx.post(f"{address}/completions", json=asked, timeout=120, trust_env=False)
    return reply.raise_for_status().json()["choices"][0]["logprobs"]["token_logprobs"][1:-1]


@contextmanager
def served(model, *flags, log):
    """Yields the address of `refgraft serve`, once it answers."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "refgraft", "serve", model, "--port", port, *flags]
    with log.open("w") as output:
        server = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=output, start_new_session=True
        )
    try:
        while not _answers(port):
            if server.poll() is not None:
                raise ChildProcessError(log.read_text()[-20_000:])
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _answers(port):
    with suppress(httpx.TransportError):
        return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
    return False
