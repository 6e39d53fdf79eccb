"""A soft prompt: a few trained embeddings, put before every question."""

from refgraft.engine.training import VirtualTokens
from refgraft.methods.base import Evidence, Intervention
from refgraft.methods.fine_tuning import learn_answers
from refgraft.results.comparison import Needs

TOKENS = 16
RATES = (0.3, 0.03)  # as shares of the embeddings' own scale


class SoftPrompt:
    name = "soft-prompt"
    needs = Needs(labels=True, gradients=True)

    def fit(self, evidence: Evidence) -> Intervention:
        candidates = []
        for rate in RATES:
            prompt = VirtualTokens(evidence.model, TOKENS, evidence.settings.seed)
            with prompt.inserted():
                epochs = learn_answers(
                    evidence, prompt, rate * prompt.scale, "Tuning a soft prompt"
                )
            details = {"tokens": TOKENS, "rate": rate, "epochs": epochs}
            candidates.append(Intervention(weights=prompt.inserted, details=details))
        return evidence.best_of(candidates, "Choosing a soft prompt")
