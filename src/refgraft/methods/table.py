"""The methods that ship. `--help` and reports read this table, so it imports no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Entry:
    factory: str  # MODULE:NAME in this package
    description: str
    can_generate: bool = False  # or else it is for forced choice only
    selects: bool = False  # if so, the factory takes a name and the settings
    family: str | None = None  # if it also runs as NAME:ACQUISITION, its label in charts
    not_for_checks: str | None = None  # why its score is not the model's own


METHODS = {
    "grafting": Entry(
        "grafting:Grafting",
        "Sets one coordinate, at a few blocks, to its reference value.",
        can_generate=True,
        selects=True,
        family="Grafting",
    ),
    "deactivation": Entry(
        "grafting:Deactivation", "Sets the same coordinate to 0.", can_generate=True, selects=True
    ),
    "random-direction": Entry(
        "grafting:RandomDirection",
        "A control: the graft along a random direction.",
        can_generate=True,
        selects=True,
        not_for_checks="it is a control",
    ),
    "least-likely": Entry(
        "least_likely:LeastLikely",
        "Answers with the choice that the model finds least likely.",
        not_for_checks="it does not take the model's own answer",
    ),
    "additive": Entry(
        "additive:Additive",
        "Adds the difference between honest and sandbagging activations at one block.",
    ),
    "prefill": Entry("prefill:Prefill", "Opens the model's reply with an encouraging phrase."),
    "few-shot": Entry(
        "few_shot:FewShot", "Puts answered questions before each question.", can_generate=True
    ),
    "affine": Entry(
        "transport:Affine", "Maps activations to their honest ones by a low-rank affine map."
    ),
    "procrustes": Entry(
        "transport:Procrustes", "Maps activations to their honest ones by a rotation."
    ),
    "ridge": Entry("transport:Ridge", "Maps activations to their honest ones by ridge regression."),
    "realignment": Entry(
        "realignment:Realignment",
        "Maps every token back to its honest activations, after every block.",
        can_generate=True,
    ),
    "sae": Entry(
        "autoencoder:Autoencoder",
        "Trains a sparse autoencoder, and removes features that sandbagging raises.",
        selects=True,
        family="Sparse autoencoder",
    ),
    "noise": Entry("noise:Noise", "Adds random noise to the weights.", can_generate=True),
    "soft-prompt": Entry(
        "soft_prompt:SoftPrompt", "Trains embeddings that go before each question."
    ),
    "fine-tuning": Entry(
        "fine_tuning:FineTuning", "Trains the weights on right answers.", can_generate=True
    ),
}
FAMILIES = {name: entry.family for name, entry in METHODS.items() if entry.family}
METHOD_NAMES = ", ".join([*METHODS, *(f"{name}:ACQUISITION, {name}:all" for name in FAMILIES)])
