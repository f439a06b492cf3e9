"""Choose the scheme for a stack of protections or for a handshake, and open a session."""

from collections.abc import Iterable, Sequence
from itertools import chain

from splitward.errors import InputError
from splitward.model.adapters import require_targets
from splitward.model.checkpoint import Checkpoint
from splitward.model.compute import Compute
from splitward.model.quantised import require_library
from splitward.model.streamed import Stream
from splitward.protections.base import RunContext
from splitward.protections.stack import REGISTRY, ProtectionSpecs
from splitward.schemes.base import Scheme
from splitward.schemes.split import Split
from splitward.secret import Secret
from splitward.settings import Cut, Strict, TrainSettings
from splitward.training.model import ClientClassifier
from splitward.training.session import Session

TWO_SERVERS = "masked"
"""The SPEC of the scheme that a run with two servers has by default."""


def open_session(
    checkpoint: Checkpoint,
    settings: TrainSettings,
    cut: Cut,
    specs: ProtectionSpecs,
    secret: Secret,
    classes: Sequence[str] = (),
    *,
    keep_sent: bool = False,
    stream: Stream | None = None,
) -> Session:
    """Load the data owner's part of a model, to train or use it at home or with servers.

    Args:
        checkpoint: The public model.
        settings: How to train.
        cut: The blocks that the data owner keeps.
        specs: The protections, of which one may be a scheme.
        secret: All noise and keys follow from it.
        classes: For an encoder, the labels to choose among.
        keep_sent: Whether `Session.sent` is to list every micro-batch.
        stream: Reads the blocks from disk as they run, for a session that stays at home.

    Raises:
        InputError: If the protections do not suit each other, the model or the settings.
    """
    require_targets(checkpoint, settings)
    compute, kind = Compute.choose(settings.device, settings.dtype), scheme_of(specs)
    if settings.quantize != "none":
        if kind is not Split:
            raise InputError(
                f"{kind.name} decides for itself how servers hold the model, so it cannot go with "
                f"--quantize {settings.quantize}"
            )
        require_library()
    context = RunContext(checkpoint, cut, compute, secret, settings, stream)
    model = (
        ClientClassifier(settings, specs, context, classes)
        if checkpoint.is_encoder
        else kind.build_model(specs, context)
    )
    for layer in model.protections:
        if layer.trains_head and model.head_is_frozen:
            raise InputError(f"{layer.name} works by training the head, which is frozen here")
    (scheme,) = model.protections.having(kind) or [Split(Strict(), context)]
    return Session(model, scheme, keep_sent=keep_sent)


def scheme_of(specs: ProtectionSpecs) -> type[Scheme]:
    """Give the one scheme that a stack names, or `Split`."""
    named = [spec.method for spec in specs if issubclass(spec.method, Scheme)]
    if len(named) > 1:
        raise InputError(
            f"{named[0].name} and {named[1].name} each decide what the server runs; choose one"
        )
    return named[0] if named else Split


def scheme_for_handshake(op: str, plugins: Iterable[type] = ()) -> type[Scheme]:
    """Give the scheme whose job this request starts: one of `plugins`, or an installed one."""
    if op == Split.handshake.op:
        return Split
    for method in chain(plugins, REGISTRY.methods.values()):
        if issubclass(method, Scheme) and method.handshake.op == op:
            return method
    raise InputError(f"no scheme here starts with {op[:40]!r}; install its package on the server")
