"""Fine-tune a language model on someone else's GPU, and know what they can read."""

import importlib

TYPE_CHECKING = False  # Until the program's main starts, Ctrl-C gives a traceback: import little.
if TYPE_CHECKING:
    from typing import Any

    from splitward.attacks.base import Attack as Attack
    from splitward.attacks.base import NotApplicable as NotApplicable
    from splitward.attacks.hidden_states import attack_states as attack_states
    from splitward.attacks.recovery import attack_transcript as attack_transcript
    from splitward.attacks.sequences import Guess as Guess
    from splitward.attacks.sequences import ObservedSequence as ObservedSequence
    from splitward.attacks.view import ServerView as ServerView
    from splitward.auditing.audit import audit as audit
    from splitward.auditing.memorisation import membership as membership
    from splitward.auditing.options import AuditOptions as AuditOptions
    from splitward.auditing.options import PlanOptions as PlanOptions
    from splitward.auditing.planning import plan as plan
    from splitward.auditing.recorded import audit_transcript as audit_transcript
    from splitward.client.consent import Remote as Remote
    from splitward.client.estimates.costs import Estimate as Estimate
    from splitward.client.evaluate import Evaluation as Evaluation
    from splitward.client.evaluate import evaluate as evaluate
    from splitward.client.export import export as export
    from splitward.client.generate import generate as generate
    from splitward.client.generate import generate_file as generate_file
    from splitward.client.history import statement as statement
    from splitward.client.module import split as split
    from splitward.client.train import train as train
    from splitward.data.records import Columns as Columns
    from splitward.errors import InputError as InputError
    from splitward.errors import SplitwardError as SplitwardError
    from splitward.methods import Channel as Channel
    from splitward.protections.base import Protection as Protection
    from splitward.protections.base import RunContext as RunContext
    from splitward.protections.crossing import Crossing as Crossing
    from splitward.protections.crossing import Prediction as Prediction
    from splitward.protections.mixins import BatchMixin as BatchMixin
    from splitward.protections.mixins import GradientMixin as GradientMixin
    from splitward.protections.mixins import LossMixin as LossMixin
    from splitward.protections.mixins import TextMixin as TextMixin
    from splitward.protections.mixins import TokenMixin as TokenMixin
    from splitward.protections.mixins import TrunkInputMixin as TrunkInputMixin
    from splitward.protections.mixins import WarmUpMixin as WarmUpMixin
    from splitward.report.format import Report as Report
    from splitward.routes.comparison import Routes as Routes
    from splitward.routes.comparison import compare_routes as compare_routes
    from splitward.routes.options import RouteOptions as RouteOptions
    from splitward.routes.recommendation import Route as Route
    from splitward.server.serving import serve as serve
    from splitward.settings import Cut as Cut
    from splitward.settings import RunOptions as RunOptions
    from splitward.settings import Sampling as Sampling
    from splitward.settings import Strict as Strict
    from splitward.settings import TrainSettings as TrainSettings
    from splitward.wire.tls import make_certificates as make_certificates
    from splitward.wire.transport import Limits as Limits

# Imported on first use, so that the command line starts without PyTorch.
_HOMES = {
    "Attack": "attacks.base",
    "AuditOptions": "auditing.options",
    "BatchMixin": "protections.mixins",
    "Channel": "methods",
    "Columns": "data.records",
    "Crossing": "protections.crossing",
    "Cut": "settings",
    "Estimate": "client.estimates.costs",
    "Evaluation": "client.evaluate",
    "GradientMixin": "protections.mixins",
    "Guess": "attacks.sequences",
    "InputError": "errors",
    "Limits": "wire.transport",
    "LossMixin": "protections.mixins",
    "NotApplicable": "attacks.base",
    "ObservedSequence": "attacks.sequences",
    "PlanOptions": "auditing.options",
    "Prediction": "protections.crossing",
    "Protection": "protections.base",
    "Remote": "client.consent",
    "Report": "report.format",
    "Route": "routes.recommendation",
    "RouteOptions": "routes.options",
    "Routes": "routes.comparison",
    "RunContext": "protections.base",
    "RunOptions": "settings",
    "Sampling": "settings",
    "ServerView": "attacks.view",
    "SplitwardError": "errors",
    "Strict": "settings",
    "TextMixin": "protections.mixins",
    "TokenMixin": "protections.mixins",
    "TrainSettings": "settings",
    "TrunkInputMixin": "protections.mixins",
    "WarmUpMixin": "protections.mixins",
    "attack_states": "attacks.hidden_states",
    "attack_transcript": "attacks.recovery",
    "audit": "auditing.audit",
    "audit_transcript": "auditing.recorded",
    "compare_routes": "routes.comparison",
    "evaluate": "client.evaluate",
    "export": "client.export",
    "generate": "client.generate",
    "generate_file": "client.generate",
    "make_certificates": "wire.tls",
    "membership": "auditing.memorisation",
    "plan": "auditing.planning",
    "serve": "server.serving",
    "split": "client.module",
    "statement": "client.history",
    "train": "client.train",
}
if not TYPE_CHECKING:  # A type checker reads the same names from the imports above.
    __all__ = list(_HOMES)


def __getattr__(name: str) -> "Any":
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(_HOMES)
