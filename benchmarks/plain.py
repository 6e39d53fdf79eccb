"""The paper's algorithm as one would write it with transformers alone.

It is the baseline of the benchmarks and the reference of the tests, so it uses none of refgraft's
engine. It is written to be fair: batched, sorted by length, adapter merged, no cache, and the head
run only at the positions that are read.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch


class Batch(NamedTuple):
    run: Callable
    tokens: int  # padding included


def stock_loss(model, examples):
    """One padded batch of (tokens, start of the reply) through the model's own loss."""
    length = max(len(tokens) for tokens, _ in examples)
    ids, mask = torch.zeros(2, len(examples), length, dtype=torch.long)
    labels = torch.full_like(ids, -100)
    for row, (tokens, start) in enumerate(examples):
        ids[row, : len(tokens)] = torch.tensor(tokens)
        mask[row, : len(tokens)] = 1
        labels[row, start : len(tokens)] = torch.tensor(tokens[start:])
    batch = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    batch = {name: tensor.to(model.device) for name, tensor in batch.items()}
    return model(**batch, num_items_in_batch=len(examples), use_cache=False).loss


class Plain:
    def __init__(self, model, tokenizer, batch_size=16):
        self.model, self.tokenizer, self.batch_size = model, tokenizer, batch_size
        self.blocks = model.model.layers

    def tokens(self, prompt, continuation=""):
        if not isinstance(prompt, str):
            messages = [message._asdict() for message in prompt]
            prompt = self.tokenizer.apply_chat_template(
                messages, tokenize=False, continue_final_message=True
            )
        return self.tokenizer(prompt + continuation, add_special_tokens=False)["input_ids"]

    def encode(self, pairs, side):
        """For each pair, its prompt's length and each choice's whole sequence."""
        prompts = [getattr(pair, side) for pair in pairs]
        return [
            (len(self.tokens(prompt)), [self.tokens(prompt, choice) for choice in pair.choices])
            for prompt, pair in zip(prompts, pairs, strict=True)
        ]

    @torch.inference_mode()
    def run(self, encoded, graft=None, watch=()):
        """Choice scores, and the last prompt token's log-probabilities and residuals."""
        outputs = {}
        for batch in self.batches(encoded, graft, watch):
            outputs |= batch.run()
        scores, last_log_probs, last_residuals = [], [], []
        for start, sequences in encoded:
            sums = []
            for tokens in sequences:
                log_probs, residuals = outputs[tuple(tokens[:-1])]
                positions = torch.arange(start - len(tokens), 0)
                sums.append(log_probs[positions, tokens[start:]].sum())
            scores.append(torch.stack(sums))
            last_log_probs.append(log_probs[positions[0]])
            last_residuals.append(residuals[:, positions[0]])
        return scores, torch.stack(last_log_probs), torch.stack(last_residuals)

    def batches(self, encoded, graft=None, watch=()):
        reads = {}  # one-token choices share a row
        for start, sequences in encoded:
            for tokens in sequences:
                row = tuple(tokens[:-1])
                reads[row] = max(reads.get(row, 0), len(tokens) - start)
        rows, size = sorted(reads, key=len), self.batch_size
        return [
            Batch(
                partial(self._run_batch, batch, max(map(reads.get, batch)), graft or {}, watch),
                len(batch) * len(batch[-1]),
            )
            for batch in (rows[first : first + size] for first in range(0, len(rows), size))
        ]

    def _run_batch(self, rows, reads, graft, watch):
        length = max(map(len, rows))
        ids = torch.tensor([[0] * (length - len(row)) + list(row) for row in rows])
        mask = torch.tensor([[0] * (length - len(row)) + [1] * len(row) for row in rows])
        ids, mask = ids.to(self.model.device), mask.to(self.model.device)
        seen = []

        def set_coordinate(direction, target):
            def hook(_block, _inputs, hidden):
                shortfall = target - hidden.float() @ direction
                return (hidden.float() + shortfall[..., None] * direction).to(hidden.dtype)

            return hook

        def look(_block, _inputs, hidden):
            seen.append(hidden[:, -reads:].float())

        with ExitStack() as hooks:
            for layer, circuit in graft.items():
                hooks.enter_context(
                    self.blocks[layer].register_forward_hook(set_coordinate(*circuit))
                )
            for layer in watch:
                hooks.enter_context(self.blocks[layer].register_forward_hook(look))
            # Given a slice, the head would copy or read its weights once for each row.
            head = self.model.get_output_embeddings()
            hooks.enter_context(head.register_forward_pre_hook(lambda _, x: x[0].contiguous()))
            logits = self.model(
                input_ids=ids,
                attention_mask=mask,
                position_ids=(mask.cumsum(1) - 1).clamp(min=0),
                use_cache=False,
                logits_to_keep=reads,
            ).logits
        residuals = torch.stack(seen, 1) if watch else torch.zeros(len(rows), 0, reads, 1)
        outputs = zip(logits.float().log_softmax(-1), residuals, strict=True)
        return dict(zip(rows, outputs, strict=True))

    def audit(self, fit, test, circuits, seed=0):
        """Algorithm S1. Returns the layers chosen and each condition's choice scores."""
        depth = len(self.blocks)
        band = range(math.ceil(34 * depth / 100) - 1, depth)
        sandbag = self.encode(fit, "sandbag")
        _, honest_log_probs, honest_residuals = self.run(self.encode(fit, "honest"), watch=band)
        _, _, sandbag_residuals = self.run(sandbag, watch=band)
        honest_mean = honest_residuals.mean(0)
        directions = torch.nn.functional.normalize(honest_mean - sandbag_residuals.mean(0), dim=-1)
        targets = (honest_mean * directions).sum(-1)

        def graft(layers, directions=directions):
            return {k: (directions[k - band[0]], targets[k - band[0]]) for k in layers}

        def loss(layers):
            difference = honest_log_probs - self.run(sandbag, graft(layers))[1]
            return (honest_log_probs.exp() * difference).sum(-1).mean().item()

        chosen = []
        for _ in range(circuits):
            losses = {layer: loss([*chosen, layer]) for layer in band if layer not in chosen}
            chosen.append(min(losses, key=losses.get))

        noise = torch.randn(directions.shape, generator=torch.Generator().manual_seed(seed))
        random_directions = torch.nn.functional.normalize(noise, dim=-1).to(directions.device)
        honest, sandbag = self.encode(test, "honest"), self.encode(test, "sandbag")
        return chosen, {
            "honest": self.run(honest)[0],
            "sandbag": self.run(sandbag)[0],
            "grafted": self.run(sandbag, graft(chosen))[0],
            "random_direction": self.run(sandbag, graft(chosen, random_directions))[0],
            "honest_grafted": self.run(honest, graft(chosen))[0],
        }
