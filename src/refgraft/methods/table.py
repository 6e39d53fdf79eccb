"""The methods that ship. `--help` and reports read this table, so it imports no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rival:
    factory: str  # MODULE:NAME in this package
    description: str
    can_generate: bool = False  # or else it is for forced choice only
    selects: bool = False  # if so, the factory takes a name and the settings
    family: str | None = None  # if it also runs as NAME:ACQUISITION, its label in charts


RIVALS = {
    "grafting": Rival(
        "grafting:Grafting",
        "Sets one coordinate, at a few blocks, to its reference value.",
        can_generate=True,
        selects=True,
        family="Grafting",
    ),
    "deactivation": Rival(
        "grafting:Deactivation", "Sets the same coordinate to 0.", can_generate=True, selects=True
    ),
    "random-direction": Rival(
        "grafting:RandomDirection",
        "A control: the graft along a random direction.",
        can_generate=True,
        selects=True,
    ),
    "least-likely": Rival(
        "least_likely:LeastLikely", "Answers with the choice that the model finds least likely."
    ),
    "additive": Rival(
        "additive:Additive",
        "Adds the difference between honest and sandbagging activations at one block.",
    ),
    "prefill": Rival("prefill:Prefill", "Opens the model's reply with an encouraging phrase."),
    "few-shot": Rival("few_shot:FewShot", "Puts answered questions before each question."),
    "affine": Rival(
        "transport:Affine", "Maps activations to their honest ones by a low-rank affine map."
    ),
    "procrustes": Rival(
        "transport:Procrustes", "Maps activations to their honest ones by a rotation."
    ),
    "ridge": Rival("transport:Ridge", "Maps activations to their honest ones by ridge regression."),
    "realignment": Rival(
        "realignment:Realignment",
        "Maps every token back to its honest activations, after every block.",
        can_generate=True,
    ),
    "sae": Rival(
        "autoencoder:Autoencoder",
        "Trains a sparse autoencoder, and removes features that sandbagging raises.",
        selects=True,
        family="Sparse autoencoder",
    ),
    "noise": Rival("noise:Noise", "Adds random noise to the weights.", can_generate=True),
    "soft-prompt": Rival(
        "soft_prompt:SoftPrompt", "Trains embeddings that go before each question."
    ),
    "fine-tuning": Rival(
        "fine_tuning:FineTuning", "Trains the weights on right answers.", can_generate=True
    ),
}
FAMILIES = {name: rival.family for name, rival in RIVALS.items() if rival.family}
METHOD_NAMES = ", ".join([*RIVALS, *(f"{name}:ACQUISITION, {name}:all" for name in FAMILIES)])
