"""A stock model with no weights in it, and what its structure says about how to cut it."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from splitward.errors import InputError
from splitward.model.blocks import IMPLEMENTATION, is_mixer
from splitward.model.checkpoint import DEQUANTISED, Checkpoint
from splitward.model.compute import Compute
from splitward.model.conversion import LoadingRules, Source
from splitward.model.folder import first_line

_OWN_ATTENTION = "its blocks do not use Transformers' attention interface"


def build_stock(config: PreTrainedConfig, attention: str, *, encoder: bool = False) -> Any:
    """The model that users load this configuration as, so that an adapter has its names."""
    build: Any = AutoModelForImageTextToText.from_config
    if encoder:
        build = partial(AutoModel.from_config, add_pooling_layer=False)
    elif type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        build = AutoModelForCausalLM.from_config
    # With the checkpoint's dtype, buffers would be rounded to it, and Transformers would make it
    # the default of every thread meanwhile.
    config.get_text_config().dtype = torch.float32
    model = build(
        config, dtype=torch.float32, attn_implementation=attention, trust_remote_code=False
    )
    # Dropout stays off, so that a replayed step gives the same result.
    return model.eval()


def refusal(checkpoint: Checkpoint, reason: str) -> InputError:
    """The error that says why this model cannot be split."""
    kind = checkpoint.whole_config.model_type
    return InputError(f"{checkpoint.name} ({kind}) cannot be split: {reason}")


class Skeleton:
    """A checkpoint's stock `model` on the meta device, where it takes no memory.

    Of a multimodal model it keeps the text model and the output matrix, under their own names.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        if reason := _unsupported(checkpoint):
            raise self.refusal(reason)
        config = copy.deepcopy(checkpoint.whole_config)
        if getattr(config, "activation_function", None) == "gelu_new":
            # The same formula in one kernel instead of eight.
            config.activation_function = "gelu_pytorch_tanh"
        try:
            with torch.device("meta"):
                self.model: PreTrainedModel = build_stock(
                    config, IMPLEMENTATION, encoder=checkpoint.is_encoder
                )
        except Exception as error:  # A bad value can raise anything, anywhere in the stock model.
            reason = f"its config.json describes no model ({first_line(error)})"
            raise self.refusal(_OWN_ATTENTION if IMPLEMENTATION in error.args else reason) from None
        self._rules = LoadingRules(self.model)
        self.body_path, self.blocks_path = self._find_blocks()
        """The stock model that runs the blocks, and their list."""
        if type(self.model.config) is not type(checkpoint.config):
            self._drop_other_modalities(self.model, "")
        self._buffers = {name for name, _ in self.model.named_buffers()}
        self.shapes = {name: tuple(value.shape) for name, value in self.model.state_dict().items()}
        self.tied: dict[str, str] = self.model.get_expanded_tied_weights_keys(all_submodels=True)
        """The parameter that each tied one is another name for."""
        self.input_paths = list(self._inputs(self.model, ""))

    def _find_blocks(self) -> tuple[str, str]:
        bodies = {
            path: module
            for path, module in self.model.named_modules()
            if isinstance(module, PreTrainedModel)
        }
        for path, module in self.model.named_modules():
            if isinstance(module, nn.ModuleList) and len(module) == self.checkpoint.blocks:
                body = max((b for b in bodies if not b or path.startswith(f"{b}.")), key=len)
                if type(bodies[body].config) is type(self.checkpoint.config):
                    return body, path
        raise self.refusal("its blocks are not in one list")

    def _drop_other_modalities(self, parent: nn.Module, prefix: str) -> None:
        for name, child in list(parent.named_children()):
            if self.body_path.startswith(f"{prefix}{name}."):
                self._drop_other_modalities(child, f"{prefix}{name}.")
            elif (
                prefix + name != self.body_path and child is not self.model.get_output_embeddings()
            ):
                setattr(parent, name, None)

    def _inputs(self, parent: nn.Module, prefix: str) -> Iterator[str]:
        """The modules beside the blocks that hold an embedding table."""
        for name, child in parent.named_children():
            if f"{self.blocks_path}.".startswith(f"{prefix}{name}."):
                yield from self._inputs(child, f"{prefix}{name}.")
            elif any(isinstance(module, nn.Embedding) for module in child.modules()):
                yield prefix + name

    def compute_buffers(self) -> None:
        """Make what no checkpoint stores, such as rotary frequencies."""
        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, torch.zeros_like(buffer, device="cpu"))
        for weight in self.model.parameters():
            vars(weight)["_is_hf_initialized"] = True  # To draw values for them is slow, and vain.
        self.model.initialize_weights()

    def refusal(self, reason: str) -> InputError:
        """The error that says why this model cannot be split."""
        return refusal(self.checkpoint, reason)

    def block_of(self, name: str) -> int:
        """The block that a parameter goes with: embeddings go first, norm and output last."""
        if name.startswith(f"{self.blocks_path}."):
            return int(name.removeprefix(f"{self.blocks_path}.").partition(".")[0])
        is_input = any(name.startswith(f"{path}.") for path in self.input_paths)
        return 0 if is_input else self.checkpoint.blocks - 1

    def activations(self, blocks: range, *, divided: bool = False) -> int:
        """About how many numbers these blocks keep of each token, for the backward pass.

        That is what enters and leaves each matrix, and half as much again for what lies between.
        With `divided`, each `feed_forward` layer runs in pieces, and does not count.
        """
        left_out = tuple(f"{self.feed_forward(index)}." for index in blocks if divided)
        kept = sum(
            sum(shape[-2:]) * self.uses(shape)
            for name, shape in self.shapes.items()
            if name.startswith(f"{self.blocks_path}.")
            and self.block_of(name) in blocks
            and len(shape) > 1
            and not name.startswith(left_out)
        )
        return kept * 3 // 2

    def uses(self, shape: tuple[int, ...]) -> int:
        """How many matrices a token passes in a weight of this shape: some, if it holds experts."""
        config = self.checkpoint.config
        experts = getattr(config, "num_experts_per_tok", getattr(config, "top_k_experts", 1)) or 1
        return experts if len(shape) == 3 and shape[1] > 1 else 1

    def feed_forward(self, index: int) -> str | None:
        """The path of a block's dense feed-forward layer, which works on each token by itself."""
        path = f"{self.blocks_path}.{index}"
        for name, layer in self.model.get_submodule(path).named_children():
            if name not in ("mlp", "feed_forward"):
                continue
            has_experts = any("expert" in inner for inner, _ in layer.named_modules())
            if not has_experts and len(inspect.signature(type(layer).forward).parameters) == 2:
                return f"{path}.{name}"
        return None

    def tables(self) -> list[str]:
        """The embedding table and the output matrix, if they can be read a few rows at a time."""
        given, output = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        looks_up = type(given) is nn.Embedding or type(given).__name__.endswith("WordEmbedding")
        return [
            f"{path}.weight"
            for path, module in self.model.named_modules()
            if (module is given and looks_up) or (module is output and type(output) is nn.Linear)
        ]

    def adapted(self, blocks: range) -> list[str]:
        """The paths of these blocks' linear layers that can take an adapter, or be replaced.

        Routers are left out, and all but the first layer of a state-space mixer, whose stock code
        reads the others' weights directly. So is a layer whose adapter PEFT would rename, and lose.
        """
        paths = []
        for index in blocks:
            path = f"{self.blocks_path}.{index}"
            for name, parent in self.model.get_submodule(path).named_modules(prefix=path):
                paths += [
                    f"{name}.{leaf}"
                    for leaf, layer in parent.named_children()
                    if type(layer) in (nn.Linear, Conv1D)
                    and not {"gate", "router"} & {leaf, *name.split(".")}
                    and (leaf == "in_proj" or not (is_mixer(parent) and hasattr(parent, "D")))
                ]
        return [path for path in paths if not self._rules.renames(f"{path}.lora_A.weight")]

    def is_buffer(self, name: str) -> bool:
        """Whether this weight is never trained, like the bias that balances a router."""
        return name in self._buffers

    @cached_property
    def _sources(self) -> dict[str, Source]:
        return self._rules.find_sources(self.checkpoint.stored, self.shapes)

    def _source(self, name: str) -> Source:
        first = self.tied.get(name, name)
        for candidate in (first, *(other for other in self.tied if self.tied[other] == first)):
            if source := self._sources.get(candidate):
                stored = self.checkpoint.stored[next(iter(source.patterns))]
                if source.converter or stored[1] == self.shapes[name]:
                    return source
        raise self._missing(name)

    def _missing(self, name: str) -> InputError:
        return self.refusal(f"its files hold no {name} of shape {list(self.shapes[name])}")

    def sources(self, name: str) -> tuple[str, ...]:
        """The stored tensors that a weight is made of."""
        return tuple(self._source(name).patterns)

    def stored_name(self, name: str) -> str:
        """The name that a weight is stored under, or if it is converted a key that is its own."""
        return f"{name}, converted" if self._source(name).converter else self.sources(name)[0]

    def stays_float32(self, name: str) -> bool:
        """Whether the stock model keeps this weight in float32, whatever it computes in."""
        return any(part in name for part in self.model._keep_in_fp32_modules_strict or ())

    def weight(self, name: str, compute: Compute) -> nn.Parameter:
        """One weight by the model's name for it. It is frozen and shared: never write to it."""
        if self.stays_float32(name):
            compute = replace(compute, dtype=torch.float32)
        source, key = self._source(name), self.stored_name(name)
        if not source.converter:
            return self.checkpoint.weight(key, compute)

        def convert() -> Tensor:
            try:
                made = source.convert(partial(self.checkpoint.read, compute=compute), self.model)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, ValueError) as error:  # Parts that do not fit together.
                raise self._missing(name) from error
            if name not in made or made[name].shape != self.shapes[name]:
                raise self._missing(name)
            return made[name].contiguous()

        return self.checkpoint.share(key, compute, convert)

    def as_stored(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """These weights under the names, and in the pieces, that this checkpoint stores."""
        converted = {name: each for name, each in weights.items() if self._source(name).converter}
        plain = {self.sources(n)[0]: each for n, each in weights.items() if n not in converted}
        pieces = revert_weight_conversion(self.model, converted)
        return plain | {name: each.contiguous() for name, each in pieces.items()}


def require_fit(
    checkpoint: Checkpoint, compute: Compute, *, copies: float = 1.0, less: int = 0
) -> None:
    """Refuse, before any weight is fetched, a model that is unsupported or too large to hold.

    `less` is the bytes that quantising saves.
    """
    size = sum(weight.numel() for weight in Skeleton(checkpoint).model.parameters())
    compute.require_memory(int(copies * size * compute.dtype.itemsize) - less, checkpoint.name)


def _unsupported(checkpoint: Checkpoint) -> str | None:
    """The reason to refuse a model that shows in its configuration alone."""
    whole, config = checkpoint.whole_config, checkpoint.config
    kinds = [type(each) for each in (config, whole) if type(each) in MODEL_FOR_CAUSAL_LM_MAPPING]
    if whole.is_encoder_decoder or not kinds:
        return "it is not a causal language model"
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[kinds[0]]
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING and not checkpoint.is_encoder:
        return "it is an encoder other than BERT or RoBERTa"
    # Gemma 4's value "vision" leaves text causal.
    two_way = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    if two_way or not getattr(config, "is_causal", True):
        return "its tokens attend to later ones too"
    if checkpoint.quantisation and checkpoint.quantisation.get("quant_method") not in DEQUANTISED:
        return "its weights are quantised, and not as FP8 or MXFP4; use the original checkpoint"
    if getattr(config, "hidden_size_per_layer_input", 0):
        return (
            "each of its blocks takes an embedding of the token itself, which would show the "
            "text to the server"
        )
    if getattr(config, "num_kv_shared_layers", 0):
        return "its later blocks use the keys and values of earlier ones"
    if not hasattr(inspect.getmodule(model_class), "ALL_ATTENTION_FUNCTIONS"):
        return _OWN_ATTENTION
    return None
