"""The kinds of reference."""

from refgraft.methods.references.base import Context, Reference
from refgraft.methods.references.examples import Transcripts
from refgraft.methods.references.labels import Labels
from refgraft.methods.references.paired import PairedPrompts
from refgraft.methods.references.trusted import TrustedModel

REFERENCES: tuple[type[Reference], ...] = (
    PairedPrompts,
    TrustedModel,
    Transcripts,
    Labels,
)


def reference_for(context: Context) -> Reference:
    """The reference that the flags give. Without one, the pairs' own honest prompts."""
    (reference,) = references_given(context) or [PairedPrompts.read(None, context)]
    return reference


def references_given(context: Context) -> list[Reference]:
    kinds = {known.kind: known for known in REFERENCES}
    return [kinds[kind].read(value, context) for kind, value in context.options.given.items()]
