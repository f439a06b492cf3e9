"""Time this machine on a stand-in for one block, so that no weight of the model need be read."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from statistics import median

import torch
from peft import LoraConfig
from transformers import LlamaConfig, LlamaModel

from splitward.model.adapters import add_adapter
from splitward.model.compute import Compute, Workers, count_workers
from splitward.model.host import release_freed_memory
from splitward.model.kernels import fuse_adapters

_HEAD_WIDTH = 64
# Past these sizes products get no faster, and the timing would take long.
_LARGEST_ON_A_CPU, _LARGEST_ON_A_GPU = (256, 768), (4096, 4096)
_REPEATS = 3


@dataclass(frozen=True)
class MachineSpeed:
    """Seconds that one worker takes while all of them are busy."""

    workers: int
    product: float
    """For a multiply-add in a product of matrices."""
    activation: float
    """For all else that training does, by the number that it keeps for the backward pass."""
    copy: float
    """For a byte that is copied to new memory."""

    @property
    def tflops(self) -> float:
        """The rate of products of the whole machine, in TFLOP/s."""
        return 2 * self.workers / self.product / 1e12


def time_machine(compute: Compute, tokens: int, width: int) -> MachineSpeed:
    """Time micro-batches of about this size. It takes a second or two, once in a process."""
    most_tokens, most_width = _LARGEST_ON_A_GPU if compute.is_accelerator else _LARGEST_ON_A_CPU
    rows = min(1 << tokens.bit_length(), most_tokens)
    heads = max(1, min(width, most_width) // _HEAD_WIDTH)
    # A small GPU streams a model whose blocks hardly fit, and a timing must not be what fills it.
    while heads > 1 and _bytes_taken(compute, rows, heads) > compute.free_memory() / 4:
        heads //= 2
    speed = _time_block(compute, rows, heads, torch.get_num_threads())
    release_freed_memory()
    return speed


def _bytes_taken(compute: Compute, rows: int, heads: int) -> int:
    width = heads * _HEAD_WIDTH
    return (2 * 13 * width + 30 * rows) * width * compute.dtype.itemsize


@cache
def _time_block(compute: Compute, rows: int, heads: int, threads: int) -> MachineSpeed:
    width, device, count = heads * _HEAD_WIDTH, compute.device, count_workers(compute.device)
    block = _stand_in(compute, heads)
    matrices = [each for each in block.layers.parameters() if each.ndim == 2]
    frozen = [each for each in matrices if not each.requires_grad]
    adapters = [each for each in matrices if each.requires_grad]
    states = torch.ones(rows, width, device=device, dtype=compute.dtype)
    # Short sequences, since attention's work is counted apart.
    sequences = states.view(-1, min(rows, 32), width)
    narrow = [each for each in frozen if each.shape[1] == width]

    def train() -> None:
        entering = sequences.detach().requires_grad_()
        with torch.enable_grad():
            total = block(inputs_embeds=entering, use_cache=False).last_hidden_state.sum()
        torch.autograd.grad(total, [entering, *adapters])[0].sum().item()

    def multiply() -> None:
        [(states @ each.T) @ each for each in narrow][-1].sum().item()

    def copy() -> None:
        [each.clone() for each in frozen][-1][0, 0].item()

    with Workers(device) as workers:

        def seconds(work: Callable[[], None]) -> float:
            times = []
            for _ in range(_REPEATS):
                started = time.perf_counter()
                if compute.is_accelerator:
                    work()
                else:
                    list(workers.map(lambda _: work(), range(count)))
                times.append(time.perf_counter() - started)
            return median(times)

        whole = seconds(train) / rows
        product = seconds(multiply) / (2 * rows * sum(each.numel() for each in narrow))
        copied = seconds(copy) / sum(each.nbytes for each in frozen)
    # The rest is never under a tenth, but a difference of two timings can come out so.
    rest = max(whole - 2 * product * sum(each.numel() for each in frozen), whole / 10)
    kept = 1.5 * sum(sum(each.shape) for each in frozen)  # As in `Skeleton.activations`.
    return MachineSpeed(count, product, rest / kept, copied)


def _stand_in(compute: Compute, heads: int) -> LlamaModel:
    """A Llama of one block with LoRA. No random number is drawn, so no run is changed."""
    width = heads * _HEAD_WIDTH
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": heads}
    config = LlamaConfig.from_dict(sizes | {"num_hidden_layers": 1})
    with torch.device("meta"):
        block = LlamaModel(config)
        layers = [n for n, each in block.named_modules() if isinstance(each, torch.nn.Linear)]
        add_adapter(LoraConfig(target_modules=layers), block)
    del block.embed_tokens
    if compute.is_accelerator or compute.dtype == torch.float32:  # As `make_trainable` does.
        fuse_adapters(block)
    torch.nn.Module.to(block, compute.dtype).to_empty(device=compute.device)
    for each in (*block.parameters(), *block.buffers()):
        each.data.fill_(1 / width)
    return block
