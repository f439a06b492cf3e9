"""Trained weights as files: one PEFT adapter, or one model, for all three slices."""

import copy
import json
import math
import re
import shutil
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path

import peft
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from splitward.model.adapters import saved_lora_config
from splitward.model.checkpoint import Checkpoint
from splitward.model.compute import Compute
from splitward.model.folder import read_object
from splitward.model.rows import FLOATS
from splitward.model.skeleton import Skeleton
from splitward.model.slices import Slice
from splitward.settings import AdapterSettings
from splitward.storage import save_tensors

_CPU = Compute(torch.device("cpu"), torch.float32)


def exported_files(tuning: AdapterSettings) -> tuple[Path, Path]:
    """Give the paths of the weights and the configuration, within the folder exported to."""
    if tuning.full:
        return Path("model", SAFE_WEIGHTS_NAME), Path("model", CONFIG_NAME)
    return Path("adapter", peft.utils.SAFETENSORS_WEIGHTS_NAME), Path(
        "adapter", peft.utils.CONFIG_NAME
    )


def is_export_of(
    weights: Mapping[str, Tensor], exported: Mapping[str, Tensor], tuning: AdapterSettings
) -> bool:
    """Tell whether an exported file holds these weights.

    `weights` may hold more than was exported, and a whole model has untrained ones too.
    """
    if tuning.full:
        exported = {name: value for name, value in exported.items() if name in weights}
    else:
        weights = {_stored_name(name): value for name, value in weights.items()}
    return bool(exported) and all(
        name in weights and value.dtype == weights[name].dtype and torch.equal(value, weights[name])
        for name, value in exported.items()
    )


def _stored_name(name: str) -> str:
    """An adapter weight's name in an export of format 1, which has no ledger to vouch for it."""
    return f"base_model.model.{name.replace('.default.', '.')}"


def save_adapter(
    skeleton: Skeleton, tuning: AdapterSettings, weights: Mapping[str, Tensor], place: Path
) -> None:
    """Have PEFT save the adapter from the skeleton, whose base weights take no memory."""
    checkpoint = skeleton.checkpoint
    config = saved_lora_config(skeleton, weights, tuning)
    # PEFT shortens the targets, and keeps them in a set whose order would differ from run to run.
    targets = sorted(config.target_modules or ())
    model = peft.get_peft_model(skeleton.model, config, low_cpu_mem_usage=True)
    for name, value in weights.items():
        path, _, leaf = name.rpartition(".")
        setattr(skeleton.model.get_submodule(path), leaf, nn.Parameter(value.detach().cpu()))
    config.base_model_name_or_path = (
        checkpoint.name if checkpoint.commit else str(checkpoint.folder)
    )
    config.revision, config.target_modules = checkpoint.commit, targets
    try:
        model.save_pretrained(str(place), save_embedding_layers=False)
    except SafetensorError as error:
        raise OSError(f"the adapter could not be written: {error}") from None
    # PEFT's model card is an empty form.
    (place / "README.md").unlink(missing_ok=True)


def save_whole(skeleton: Skeleton, trained: Mapping[str, Tensor], place: Path) -> None:
    """Save a full fine-tune in float32, bit for bit, with any weights that were not trained."""
    weights = dict(trained)
    checkpoint, cpu = skeleton.checkpoint, Compute.choose("cpu", "float32")
    is_text_alone = type(skeleton.model.config) is type(checkpoint.config)
    config = copy.deepcopy(checkpoint.config if is_text_alone else checkpoint.whole_config)
    # Under a frozen head the output matrix was trained apart from the embeddings.
    tied = {} if any(name in weights for name in skeleton.tied) else skeleton.tied
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
        part.dtype = cpu.dtype
        if tied != skeleton.tied:
            part.tie_word_embeddings = False
    if not is_text_alone:
        used = {stored for name in skeleton.shapes for stored in skeleton.sources(name)}
        others = checkpoint.stored.keys() - used
        weights |= {n: checkpoint.read(n, cpu) for n in others if not n.endswith("lm_head.weight")}
    for name in skeleton.shapes.keys() - weights.keys() - tied.keys():
        weights[name] = skeleton.weight(name, cpu).detach()
    config.save_pretrained(place)
    save_tensors(place / SAFE_WEIGHTS_NAME, weights, {"format": "pt"})


class MergedWeights:
    """Each weight by name, in float32, read when it is asked for. `trained` is as exported."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device,
        trained: Mapping[str, Tensor] | None = None,
        tuning: AdapterSettings | None = None,
    ) -> None:
        self.checkpoint, self.skeleton = checkpoint, Skeleton(checkpoint)
        self._compute, self.trained = Compute(device, torch.float32), trained or {}
        self._lora_scale = tuning.alpha / tuning.rank if tuning else 0.0

    def __contains__(self, name: str) -> bool:
        return name in self.skeleton.shapes

    def is_changed(self, name: str) -> bool:
        """Tell whether training has made this weight other than the checkpoint's."""
        adapter = f"{name.removesuffix('.weight')}.lora_A.default.weight"
        return any(each in self.trained for each in (name, self.skeleton.tied.get(name), adapter))

    def __getitem__(self, name: str) -> Tensor:
        device, model = self._compute.device, self.skeleton.model
        for candidate in (name, self.skeleton.tied.get(name, name)):
            if candidate in self.trained:
                return self.trained[candidate].detach().to(device, torch.float32)
        weight = self.skeleton.weight(name, self._compute).detach()
        layer = name.removesuffix(".weight")
        if f"{layer}.lora_A.default.weight" not in self.trained:
            return weight
        down, up = (self.trained[f"{layer}.lora_{half}.default.weight"] for half in "AB")
        change = self._lora_scale * up.detach().to(weight) @ down.detach().to(weight)
        return weight + (change.T if isinstance(model.get_submodule(layer), Conv1D) else change)

    def model(self, compute: Compute) -> Slice:
        whole = Slice(self.checkpoint, range(self.checkpoint.blocks), compute)
        for name in whole.stored_names if self.trained else ():
            whole.replace_weight(name, nn.Parameter(self[name].to(compute.dtype), False))
        return whole


def save_merged(merged: MergedWeights, place: Path, dtype: torch.dtype) -> float:
    """Write the whole trained model in the checkpoint's own files, holding one tensor at a time.

    Gives the size of the error that rounding to `dtype` made, as a share of what training changed.
    """
    checkpoint, skeleton = merged.checkpoint, merged.skeleton
    stored, errors = dict(checkpoint.stored), torch.zeros(2, dtype=torch.float64)
    changed = [name for name in skeleton.shapes if merged.is_changed(name)]
    made_from = {s: n for n in changed if n not in skeleton.tied for s in skeleton.sources(n)}
    # Under a frozen head the output matrix was trained apart from the embeddings.
    untied = [name for name in skeleton.tied if name in merged.trained]
    copies = {name for name in changed if name in skeleton.tied and name in stored}.union(untied)
    kinds = _stored_kinds(checkpoint, dtype)
    for name in untied:
        source = skeleton.sources(name)[0]
        for each in (name, skeleton.tied[name]) if source == name else (name,):
            stored[each], kinds[each] = stored[source], kinds[source]
            copies.add(each)
    made_from |= {name: name for name in copies}

    @lru_cache(maxsize=1)
    def pieces(name: str) -> dict[str, Tensor]:
        kind = FLOATS[kinds[name if name in copies else skeleton.sources(name)[0]]]
        rounded = (exact := merged[name]).to(kind)
        others = rounded, skeleton.weight(name, _CPU)
        errors.add_(torch.stack([(exact - each).norm() for each in others]).square())
        return {name: rounded} if name in copies else skeleton.as_stored({name: rounded})

    def tensor(name: str) -> Tensor:
        if name in made_from:
            return pieces(made_from[name])[name]
        if kinds[name] in FLOATS:
            return checkpoint.read(name, Compute(_CPU.device, FLOATS[kinds[name]]))
        with safe_open(stored[name][0], "pt") as file:
            found: Tensor = file.get_tensor(name)
        return found

    files, size = {name: path.name for name, (path, _) in stored.items()}, 0
    for file in sorted(set(files.values())):
        entries = {name: (kinds[name], stored[name][1]) for name in files if files[name] == file}
        size += _write_shard(place / file, entries, tensor)
    if set(files.values()) != {SAFE_WEIGHTS_NAME}:
        index = {"metadata": {"total_size": size}, "weight_map": files}
        (place / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True))
    config = read_object(checkpoint.folder / CONFIG_NAME)
    for part in filter(None, (config, config.get("text_config"))):
        for key in ("_name_or_path", "quantization_config"):
            part.pop(key, None)
        if untied:
            part["tie_word_embeddings"] = False
        part.pop("torch_dtype", None)
        part["dtype"] = str(dtype).removeprefix("torch.")
    (place / CONFIG_NAME).write_text(json.dumps(config, indent=2))
    for path in checkpoint.folder.glob("*processor_config.json"):
        shutil.copyfile(path, place / path.name)
    return float((errors[0] / errors[1].clamp_min(1e-60)).sqrt())


def _stored_kinds(checkpoint: Checkpoint, dtype: torch.dtype) -> dict[str, str]:
    """Each tensor's dtype as safetensors names it: `dtype` for floats and what was quantised."""
    kinds = dict.fromkeys(checkpoint.stored, "BF16")
    for path in checkpoint.weight_files:
        with safe_open(path, "pt") as file:
            found = {name: file.get_slice(name).get_dtype() for name in kinds.keys() & file.keys()}
        kinds |= {name: kind for name, kind in found.items() if not kind.startswith("F8")}
    chosen = next(kind for kind, each in FLOATS.items() if each == dtype)
    return {name: chosen if kind in FLOATS else kind for name, kind in kinds.items()}


def _write_shard(
    path: Path, entries: Mapping[str, tuple[str, tuple[int, ...]]], tensor: Callable[[str], Tensor]
) -> int:
    """Write a safetensors file, and give its tensors' bytes. The library would hold them all."""
    sizes = {n: int(re.sub(r"\D", "", kind) or 8) // 8 for n, (kind, _) in entries.items()}
    names = sorted(entries, key=lambda name: -sizes[name])  # So that each is aligned.
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        kind, shape = entries[name]
        start, end = end, end + sizes[name] * math.prod(shape)
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(tensor(name).flatten().view(torch.uint8).numpy().data)
    return end
