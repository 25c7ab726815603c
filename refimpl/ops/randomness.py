"""Random bits from a counter-based generator, so that every element is computed on its own."""

import math
from collections.abc import Iterator

import numpy as np

from refimpl.ir.op import Accuracy, Check, Pattern, Primitive, require
from refimpl.ir.types import Array, Shape, TensorType
from refimpl.loops.handlers import ops
from refimpl.loops.indices import Index, flatten_index
from refimpl.loops.operands import Operand, Scalar
from refimpl.ops.movement import concrete

_UINT32, _UINT64 = np.dtype("uint32"), np.dtype("uint64")
#: The constants of Threefry-2x32 (Salmon, Moraes, Dror and Shaw, 2011).
_ROTATIONS, _PARITY, _KEY_INJECTIONS = ((13, 15, 26, 6), (17, 29, 16, 24)), 0x1BD11BDA, 5


class RandomBits(Primitive):
    """uint64 elements: Threefry-2x32, 20 rounds, of each row-major position under a uint64 key."""

    shape: Shape
    accuracy, pattern = Accuracy.EXACT, Pattern.POINTWISE
    never_folded = "it is random"

    def infer(self, key: TensorType) -> TensorType:
        require(key == TensorType(_UINT64, ()), f"the key is {key}, not u64[]")
        return TensorType(_UINT64, self.shape)

    def conditions(self, key: TensorType) -> Iterator[Check]:
        return (Check(0, "<=", size, "a size is negative") for size in self.shape)

    def evaluate(self, key: Array) -> Array:
        positions = np.arange(math.prod(concrete(self.shape)), dtype=_UINT64)
        keys: list[Array] = [(key >> 32).astype(_UINT32), key.astype(_UINT32)]
        keys.append(keys[0] ^ keys[1] ^ _PARITY)
        high: Array = (positions >> 32).astype(_UINT32) + keys[0]
        low: Array = positions.astype(_UINT32) + keys[1]
        for turn in range(1, _KEY_INJECTIONS + 1):
            for rotation in _ROTATIONS[(turn - 1) % 2]:
                high = high + low
                low = (low << rotation | low >> 32 - rotation) ^ high
            high, low = high + keys[turn % 3], low + keys[(turn + 1) % 3] + turn
        return (high.astype(_UINT64) << 32 | low).reshape(concrete(self.shape))

    def lower(self, index: Index, key: Operand) -> Scalar:
        def number(value: int) -> Scalar:
            return ops.constant(value, _UINT32)

        def halves(word: Scalar) -> list[Scalar]:
            return [ops.cast(bits, _UINT32) for bits in (ops.shr(word, half), word)]

        half = ops.constant(32, _UINT64)
        keys = halves(key[()])
        keys.append(ops.xor(ops.xor(*keys), number(_PARITY)))
        position = ops.cast(ops.index_expr(flatten_index(index, self.shape)), _UINT64)
        high, low = map(ops.add, halves(position), keys)
        for turn in range(1, _KEY_INJECTIONS + 1):
            for rotation in _ROTATIONS[(turn - 1) % 2]:
                high = ops.add(high, low)
                rotated = ops.or_(
                    ops.shl(low, number(rotation)), ops.shr(low, number(32 - rotation))
                )
                low = ops.xor(rotated, high)
            high = ops.add(high, keys[turn % 3])
            low = ops.add(low, ops.add(keys[(turn + 1) % 3], number(turn)))
        return ops.or_(ops.shl(ops.cast(high, _UINT64), half), ops.cast(low, _UINT64))
