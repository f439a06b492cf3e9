"""Two servers, each of which sees one additive share of every product's input."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm

from splitward.data.batches import FixedShape
from splitward.errors import ProtocolError, SplitwardError
from splitward.methods import Channel
from splitward.model.skeleton import Skeleton
from splitward.protections.base import RunContext
from splitward.protections.mixins import BatchMixin
from splitward.schemes.base import OffloadCosts
from splitward.schemes.offload.client import Offload, OffloadOptions, ProductOrder, side_by_side
from splitward.schemes.offload.messages import Product
from splitward.schemes.offload.server import exact_product
from splitward.schemes.offload.slices import read_quantised
from splitward.secret import Secret
from splitward.settings import Strict
from splitward.wire.frames import all_finite

# Just short of int32's end, for the rounding of float32 norms.
_LARGEST = 0.99 * 2**31
# Below this, squares underflow and a norm could come out too small.
_LEAST_NORM = 1e-15
# Larger requests leave the cache at each of the many passes over them.
_REQUEST_ELEMENTS = 2**20


class _Direction:
    """What the client keeps of one int8 [inner, columns] matrix."""

    def __init__(self, matrix: Tensor) -> None:
        self.probe = FreivaldsCheck(matrix)
        longest = max(
            float(vector_norm(some.float(), dim=0).max()) for some in matrix.split(512, 1)
        )
        # By Cauchy-Schwarz, no row of this norm has a product outside int32.
        self.norm = _LARGEST / max(1.0, longest)


class Masked(BatchMixin, Offload):
    """An offload that splits every row into two random shares, and checks every result."""

    name = "masked"
    summary = (
        "Splits the input of every frozen matrix product into two uniform shares modulo 2^32, one "
        "for each of two servers, and checks every result. No text leaks unless they collude."
    )
    source = "additive secret sharing, with Freivalds' check as in Slalom (arXiv:1806.03287)"
    departures = ("The frozen weights are rounded to int8, with a scale for each output.",)
    covers = frozenset(Channel)
    assumption = (
        "the two servers do not collude, and no one sees the inside of both links. Volume and "
        "timing still show."
    )
    ladder = ("",)
    servers = 2
    pads_to_max_tokens = checks_replies = True
    arithmetic = "ring"
    offloads_ends = True
    # Each way, one share goes out and two results come back, in int32. The times are from
    # benchmarks/offload.py at widths of 1,024 to 4,096, where a byte took 1.5 to 4.4 ns.
    costs = OffloadCosts(3 * 4, byte_seconds=3e-9, message_seconds=1.5e-3, server_slowdown=2.5)

    Options = OffloadOptions

    def __init__(self, options: Strict, context: RunContext) -> None:
        super().__init__(options, context)
        self._scales: dict[Product, Tensor] = {}
        self._directions: dict[tuple[Product, bool], _Direction] = {}
        self._cheated = False

    def fixed_shape(self) -> FixedShape:
        context = self.context
        return FixedShape(min(context.training.max_tokens, context.checkpoint.max_positions))

    def prepare(self, skeleton: Skeleton, product: Product) -> None:
        levels, self._scales[product] = read_quantised(skeleton, product)
        self._directions[product, False] = _Direction(levels.T)
        self._directions[product, True] = _Direction(levels)

    def hidden_product(self, order: ProductOrder, pieces: Sequence[Tensor]) -> Tensor:
        product = pieces[0].new_empty(len(pieces[0]), order.columns)
        widest = max(order.columns, sum(piece.shape[1] for piece in pieces))
        starts = range(0, len(product), -(-_REQUEST_ELEMENTS // widest))
        spans = [slice(start, start + starts.step) for start in starts]
        waits = [self._share(order, span.start, [each[span] for each in pieces]) for span in spans]
        for span in spans:
            product[span] = waits.pop(0)()
        return product

    def _share(
        self, order: ProductOrder, start: int, pieces: Sequence[Tensor]
    ) -> Callable[[], Tensor]:
        """Send some rows' shares. The function returned waits for their product, and checks it."""
        direction = self._directions[order.product, order.backward]
        channels = self._scales[order.product]
        rows = side_by_side(pieces, torch.float32, torch.device("cpu"))
        if order.backward:
            rows *= channels
        units = vector_norm(rows, dim=1, keepdim=True).clamp_min_(_LEAST_NORM) / direction.norm
        if not all_finite(units):
            raise SplitwardError("a state or a gradient is not finite; lower --lr")
        # Rounding toward zero cannot lengthen a row.
        integers = rows.div_(units).int()

        # Never from the run's own secret: a resumed or resent product must get a new mask.
        seed = Secret.fresh()
        key = torch.frombuffer(bytearray(seed.key), dtype=torch.uint8)
        place = range(start, start + len(integers))
        first = order.ask(0, {"seed": key}, place)
        mask = seed.bits(*integers.shape)
        second = order.ask(1, {"rows": torch.sub(integers, mask, out=mask)}, place)
        expected = direction.probe.expects(integers)

        def wait() -> Tensor:
            result = first().add_(second())
            if self._cheated or not direction.probe.accepts(expected, result):
                self._cheated = True
                raise ProtocolError(
                    f"a server returned a wrong product in block {order.product.block}, which was "
                    "not used. One of the two is faulty or dishonest; the check cannot tell which"
                )
            product = result.float().mul_(units)
            return product if order.backward else product.mul_(channels)

        return wait


PRIME = 2**53 - 111
"""Small enough for a residue times 256 to stay in int64."""

_BALANCE = 0x80_8080_8080_8080


class FreivaldsCheck:
    """Freivalds' check of a product Y = X M, at a cost that does not grow with M's area.

    For a secret uniform s, the product is right if Y s = X (M s). A wrong one passes once in PRIME
    tries. The modulus must be a prime above 2^32: modulo 2^32, an error in a top bit would pass
    half of all probes. The probe serves until it fails, so a failure must end its use.
    """

    def __init__(self, matrix: Tensor) -> None:
        """`matrix` is the client's own int8 [inner, columns]. Nothing of its size is kept."""
        secret = (Secret.fresh().bits(matrix.shape[1], dtype=torch.int64) & (2**53 - 1)) % PRIME
        self._of_result = _digits(secret)
        self._of_rows = _digits(_residues(exact_product(self._of_result.T, matrix.T).T))

    def expects(self, rows: Tensor) -> Tensor:
        """The few numbers that `accepts` needs of these int32 rows."""
        return exact_product(rows, self._of_rows)

    def accepts(self, expected: Tensor, result: Tensor) -> bool:
        """Whether the int32 `result` is those rows times the matrix, over the integers."""
        return not _residues(exact_product(result, self._of_result) - expected).any()


def _digits(residues: Tensor) -> Tensor:
    """[count] residues to their [count, 8] signed digits in base 256."""
    return ((residues + _BALANCE) ^ _BALANCE).view(torch.int8).view(-1, 8)


def _residues(sums: Tensor) -> Tensor:
    """[count] residues, from the [count, 8] products with each digit apart."""
    total = torch.zeros_like(sums[:, 0])
    for column in reversed(sums.unbind(1)):
        total = torch.add(column, total, alpha=256).remainder_(PRIME)
    return total
