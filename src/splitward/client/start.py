"""The weights that a run starts from, when they are another run's or a PEFT adapter's."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME
from torch import Tensor

from splitward.client.run_folder import RunFolder, model_weights
from splitward.data.limits import load_json
from splitward.errors import InputError
from splitward.model.adapters import layer_names, possible_targets, trainable_shapes
from splitward.model.checkpoint import Checkpoint, open_checkpoint
from splitward.settings import TrainSettings, parse_as
from splitward.storage import load_tensors, read_errors
from splitward.training.session import Session
from splitward.wire.frames import state_digest

log = logging.getLogger(__name__)

_INHERITED = ("full", "rank", "alpha", "targets")
_LORA_WEIGHT = re.compile(r"base_model\.model\.(.+\.lora_[AB])\.weight")
# Each makes the same tensors mean another model than plain LoRA's.
_VARIANTS = (
    *("use_dora", "use_rslora", "use_qalora", "rank_pattern", "alpha_pattern"),
    *("layer_replication", "alora_invocation_tokens", "target_parameters"),
)
_CHANGES_THE_BASE = ("pissa", "olora", "loftq", "corda", "lora_ga")


@dataclass(frozen=True)
class Start:
    """Trained weights to go on from, with what they say of their model and their tuning."""

    source: Path
    model: str | None
    revision: str | None
    """Only a run knows it."""
    tuning: dict[str, Any]
    weights: dict[str, Tensor]
    """Under their names in the unsplit model. Empty if the run that resumes has them already."""
    digest: str

    def model_for(self, given: TrainSettings) -> str:
        """Give the model that the user named, or else the one that these weights are for."""
        return given.model if "model" in given.model_fields_set else self.model or given.model

    def completing(self, given: TrainSettings, checkpoint: Checkpoint) -> TrainSettings:
        """Give `given` with the tuning of these weights. Refuses another model or tuning."""
        self._require_model(checkpoint)
        own, asked = dict(self.tuning), {name: getattr(given, name) for name in _INHERITED}
        if self.weights and (own["targets"] or asked["targets"]):
            every = ",".join(sorted(possible_targets(checkpoint)))
            for each in (own, asked):
                each["targets"] = None if each["targets"] == every else each["targets"]
        for name in sorted(given.model_fields_set & own.keys()):
            if asked[name] != own[name]:
                raise InputError(
                    f"{self.source} was trained with --{name} {own[name] or 'unset'}, not "
                    f"{asked[name] or 'unset'}. Leave --{name} out, or merge those weights into "
                    "their model and give that as --model"
                )
        values = given.model_dump(exclude_unset=True) | own
        return parse_as(TrainSettings, values, f"the settings of {self.source}")

    def require_fit(self, session: Session) -> None:
        """Refuse weights for which the run has no place, and which it would so leave out."""
        checkpoint = session.checkpoint
        trunk = session.cut.ranges(checkpoint.blocks)[1]
        last = session.settings.last_blocks
        shapes = {} if last else trainable_shapes(checkpoint, trunk, session.settings.tuning)
        shapes |= {name: tuple(each.shape) for name, each in session.weights(trunk=False).items()}
        for name, weight in self.weights.items():
            if shapes.get(name) != tuple(weight.shape):
                flag = "--last-blocks" if last else "--freeze-head"
                frozen = (last or session.settings.freeze_head) and name not in shapes
                raise InputError(
                    f"{self.source} holds {name[:100]} of shape {list(weight.shape)}, which this "
                    f"run of {checkpoint.name} does not train. "
                    + (f"Leave out {flag}" if frozen else "Check --model")
                )

    def _require_model(self, checkpoint: Checkpoint) -> None:
        name, _, commit = (self.model or "").partition("@")
        if self.revision:
            same = self.revision == checkpoint.revision
        elif name and Path(name).is_dir():
            here = Path(name).resolve() == checkpoint.folder.resolve()
            same = here or open_checkpoint(name).revision == checkpoint.revision
        elif name and checkpoint.commit and not Path(name).is_absolute():
            # The hub has models under old names with no owner, such as gpt2.
            same = f"/{checkpoint.name}".casefold().endswith(f"/{name}".casefold())
            same &= not re.fullmatch("[0-9a-f]{40}", commit) or commit == checkpoint.commit
        else:
            log.warning("only its shapes show that %s is for %s", self.source, checkpoint.name)
            return
        if not same:
            raise InputError(
                f"{self.source} was trained from {self.model}, and {checkpoint.name} has other "
                "weights; give that model as --model"
            )


def find_start(source: Path | None, folder: RunFolder) -> Start | None:
    """Read what the run in `folder` starts from. One that resumes does not need `source` again."""
    run = folder.run() if folder.exists else None
    if run and run.start and (not source.exists() if source else folder.started):
        settings = run.settings
        return Start(folder.path, settings.model, run.revision, _tuning(settings), {}, run.start)
    if source is None:
        return None
    if source.resolve().is_relative_to(folder.path.resolve()):
        raise InputError("a run cannot start from itself; choose another --out")
    if RunFolder(source).exists:
        return _from_run(source)
    if (source / CONFIG_NAME).is_file():
        return _from_adapter(source)
    raise InputError(f"--start-from {source} is no folder with a run.json or an {CONFIG_NAME}")


def _tuning(settings: TrainSettings) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in _INHERITED}


def _from_run(source: Path) -> Start:
    run, state = RunFolder(source).run(), RunFolder(source).trained()
    if any(name.startswith("ends/protection-") for name in state):
        raise InputError(
            f"the protection of {source} trained layers of its own, without which its weights are "
            "not the trained model, so no run can start from them"
        )
    weights, settings = model_weights(state), run.settings
    return Start(
        source, settings.model, run.revision, _tuning(settings), weights, state_digest(weights)
    )


def _from_adapter(source: Path) -> Start:
    remedy = "Save the adapter again with PEFT, as safetensors"
    with read_errors(source / CONFIG_NAME, remedy):
        config = load_json((source / CONFIG_NAME).read_text("utf-8-sig"))
    if not isinstance(config, dict) or config.get("peft_type") != "LORA":
        raise InputError(f"{source} is not a LoRA adapter, which is the kind that splitward trains")
    stored = load_tensors(source / SAFETENSORS_WEIGHTS_NAME, remedy).tensors
    unusual = [name for name in _VARIANTS if config.get(name)]
    unusual += [name[:100] for name in stored if not _LORA_WEIGHT.fullmatch(name)]
    if (init := str(config.get("init_lora_weights")).lower()).startswith(_CHANGES_THE_BASE):
        unusual.append(f"init_lora_weights={init[:30]}")
    if unusual:
        raise InputError(
            f"{source} is not plain LoRA, as it has {unusual[0]}. Merge it into its model, and "
            "give that as --model"
        )
    weights = {
        _LORA_WEIGHT.sub(r"\1.default.weight", name): each.to(torch.float32, copy=True)
        for name, each in stored.items()
    }
    layers = {name.partition(".lora_")[0] for name in weights}
    if not 0 < len(weights) == 2 * len(layers) or not all(
        each.isfinite().all() for each in weights.values()
    ):
        raise InputError(f"{source} lacks weights, or has some that are not finite. {remedy}")
    tuning = {"full": False, "rank": config.get("r"), "alpha": config.get("lora_alpha")}
    tuning["targets"] = ",".join(sorted(layer_names(layers)))
    base, commit = config.get("base_model_name_or_path"), config.get("revision")
    model = f"{base}@{commit}" if base and commit else str(base or "") or None
    return Start(source, model, None, tuning, weights, state_digest(weights))
