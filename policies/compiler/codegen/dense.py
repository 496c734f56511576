"""Dense and convolutional layers: packed weights, tiles of sums in registers, and the epilogue.

Whichever tile a sum falls in, it takes the same terms in the same order. That is why results depend neither
on the batch nor on the machine.
"""

import math
import operator
from collections.abc import Iterator, Sequence

import numpy as np

from policyrunner.policies.compiler.codegen.memory import PLAIN, Fact, Kernel, Machine
from policyrunner.policies.compiler.codegen.sweeps import fold
from policyrunner.policies.compiler.instructions import Index, Pointer, Value, select
from policyrunner.policies.compiler.operations import PARTS, Dense, offsets_of
from policyrunner.tensors import Array
from policyrunner.tensors.allocator import ALIGNMENT

TILE_HEIGHTS = (6, 4, 2, 1)  # in rows; each takes what those before it leave over
UNROLLED_FMAS = 48  # in one round of the innermost loop, at most
SUMS_IN_FLIGHT = 8  # two FMA units, each with a latency of four cycles
SLAB_DEPTH, SLAB_VECTORS = 64, 12  # 24 kB of weights
CACHED_BYTES = 2**20  # larger weights come from far away
PLAIN_BYTES = 1024  # of the sums that plain loops keep on the stack


def write_layer(kernel: Kernel, layer: Dense) -> None:
    kinds = (_DotProducts, _Sparse, _Depthwise, _Tiles)
    next(kind for kind in kinds if kind.suits(layer, kernel.machine))(kernel, layer).write()


def _even_share(total: int, most: int) -> int:
    """The size of the fewest equal shares of at most that size."""
    return math.ceil(total / math.ceil(total / most))


class _Layer:
    """A layer's rows are the vectors that it multiplies: those of some agents, or an image's windows."""

    def __init__(self, kernel: Kernel, layer: Dense) -> None:
        self.kernel, self.code, self.layer = kernel, kernel.code, layer
        self.depth, self.width = map(int, layer.weights.shape)
        self.rows = kernel.count * (layer.size // self.width)
        self.epilogue = kernel.step.formulas[0] if kernel.step.formulas else None
        self.x = kernel.rows(layer.operands[0]).first
        others = [leaf for leaf in self.epilogue.leaves if leaf is not layer] if self.epilogue else []
        self.ends = {end: kernel.rows(end).first for end in (*others, kernel.step.result)}

    @staticmethod
    def suits(layer: Dense, machine: Machine) -> bool:
        return True

    def finish(self, total: Value, place: Index, offset: int = 0) -> None:
        """Apply the epilogue to sums, and store them."""
        ends = {end: first + place + offset for end, first in self.ends.items()}
        y = ends.pop(self.kernel.step.result)
        if self.epilogue:
            leaves = {leaf: address.load(total.length) for leaf, address in ends.items()}
            total = self.epilogue.evaluate(self.code, total.length, leaves | {self.layer: total})
        y.store(total)


class _Tiles(_Layer):
    """Vectors run along the outputs. The weights of each group lie in panels of a tile's width."""

    def __init__(self, kernel: Kernel, layer: Dense) -> None:
        super().__init__(kernel, layer)
        window = layer.window
        self.groups = self._groups()
        self.columns = self.width // self.groups
        self.terms = window.terms if window else ((self.depth, 1),)
        self.start = kernel.sequence(window.starts) if window else lambda row: row * self.depth
        self.length, self.panel = self._lengths()
        self.padded = self.columns + -self.columns % self.panel
        shape = self.groups, self.padded // self.panel, self.depth, self.panel
        self.weights = kernel.constant(kernel.memory.add("weights", shape, layer.dtype, self._pack))
        biases = np.pad(layer.biases.reshape(self.groups, -1), [(0, 0), (0, self.padded - self.columns)])
        self.bias = kernel.constant(kernel.memory.copy("bias", biases))

    def _groups(self) -> int:
        return self.layer.window.groups if self.layer.window else 1

    def _lengths(self) -> tuple[int, int]:
        """Of a vector and of a panel. The tallest tile and one line of weights fill the registers."""
        machine, itemsize = self.kernel.machine, self.layer.dtype.itemsize
        if machine == PLAIN:
            return (length := _even_share(self.columns, PLAIN_BYTES // itemsize)), length
        length, vectors = machine.vector_bytes // itemsize, (machine.registers - 1) // (TILE_HEIGHTS[0] + 1)
        return length, min(vectors, math.ceil(self.columns / length)) * length

    def _pack(self, packed: Array) -> None:
        for panels, weights in zip(packed, np.split(self.layer.weights, self.groups, 1), strict=True):
            for panel, start in zip(panels, range(0, self.columns, self.panel), strict=True):
                panel[:, : self.columns - start] = weights[:, start : start + self.panel]

    def write(self) -> None:
        code, kernel = self.code, self.kernel
        backwards = None if self.layer.window or kernel.machine == PLAIN else kernel.told(Fact.BACKWARDS)
        with code.loop(0, self.groups, name="group") as group:
            for first, stop, height in self._shares():
                span = self._span(height)
                for column, columns in code.chunks(self.columns, span):
                    if isinstance(column, Value) and backwards:
                        # Every other time, start with the panels used last, which may still be in the cache.
                        column = select(backwards, (self.columns // span - 1) * span - column, column)
                    with code.loop(first, stop, height, name="row") as row:
                        self._tile(group.index, row.index, height, column, columns)

    def _shares(self) -> Iterator[tuple[Index, Index, int]]:
        """The first row, the stop and the height for each kind of tile."""
        if isinstance(rows := self.rows, Value):
            done = self.code.index(0)
            for height in TILE_HEIGHTS:
                stop = rows - (rows - done) % height
                with self.code.when(done < stop):
                    yield done, stop, height
                done = stop
            return
        # A known number of rows is shared out evenly, so that no tile is too short to keep the CPU busy.
        fitting = (self.kernel.machine.registers - 1) // (self.panel // self.length) - 1
        height, taller = divmod(rows, math.ceil(rows / max(1, min(SUMS_IN_FLIGHT, fitting))))
        if middle := taller * (height + 1):
            yield 0, middle, height + 1
        yield middle, rows, height

    def _skips_zeros(self, height: int) -> bool:
        return height == 1 and not self.layer.window and self.layer.may_skip_zeros

    def _span(self, height: int) -> int:
        """The columns of a tile: whole panels, and enough of them to keep the FMA units busy."""
        most = self.kernel.machine.registers // 2
        # Each search for the zeros should serve many columns.
        vectors = most if self._skips_zeros(height) else min(most, SUMS_IN_FLIGHT // height)
        return self.panel * max(1, vectors * self.length // self.panel)

    def _tile(self, group: Index, row: Index, height: int, column: Index, columns: int) -> None:
        inputs, starts = self._inputs(group, row, height, column), range(0, columns, self.length)
        sums = [self.code.constant(0, self.layer.dtype, self.length)] * (height * len(starts))
        packed = group * self.padded + column
        sums = self._sum(sums, inputs, self.weights + packed * self.depth, columns, self.terms)
        place = row * self.width + (group * self.columns + column)
        for j, start in enumerate(starts):
            bias = (self.bias + packed + start).load(self.length)
            kept = range(min(self.length, columns - start))
            for i, total in enumerate(sums[j :: len(starts)]):
                self.finish((total + bias).shuffle(kept), place, i * self.width + start)

    def _inputs(self, group: Index, row: Index, height: int, column: Index) -> list[Pointer]:
        """The first term of each row of a tile."""
        if window := self.layer.window:
            return [self.x + group * window.group_stride + self.start(row + i) for i in range(height)]
        first = self.x + self.start(row)
        return [first + i * self.depth for i in range(height)]

    def _factors(self, x: Pointer, columns: int) -> list[Value]:
        """What one term of a row multiplies each vector of weights by."""
        return [x.load().splat(self.length)] * math.ceil(columns / self.length)

    def _sum(
        self,
        sums: list[Value],
        inputs: Sequence[Pointer],
        weights: Pointer,
        columns: int,
        terms: Sequence[tuple[int, int]],
    ) -> list[Value]:
        """Add terms to each sum of a tile, in a loop for each of their axes."""
        if not terms:
            starts = range(0, columns, self.length)
            offsets = (start // self.panel * self.panel * (self.depth - 1) + start for start in starts)
            vectors = [(weights + offset).load(self.length) for offset in offsets]
            pairs = (pair for x in inputs for pair in zip(self._factors(x, columns), vectors, strict=True))
            return [factor.fma(vector, total) for (factor, vector), total in zip(pairs, sums, strict=True)]
        (count, stride), *inner = terms
        line = self.panel * math.prod(count for count, _ in inner)
        # The tallest tiles do nearly all of a large job, so only there is unrolling worth its code.
        hot = not inner and len(inputs) >= (TILE_HEIGHTS[0] if isinstance(self.rows, Value) else 4)
        unrolled = max(
            n for n in range(1, 5) if n == 1 or (hot and not count % n and n * len(sums) <= UNROLLED_FMAS)
        )
        nonzero = inputs[0] if self._skips_zeros(len(inputs)) else None
        with self.code.loop(0, count, unrolled, sums, name="k", hot=hot, nonzero=nonzero) as k:
            here, lines = [x + k.index * stride for x in inputs], weights + k.index * line
            for n in range(unrolled):
                moved = [x + n * stride for x in here]
                k.carried = self._sum(k.carried, moved, lines + n * line, columns, inner)
        return k.carried


class _Depthwise(_Tiles):
    """Each channel is a group of its own. They lie side by side, so one tile takes many of them."""

    @staticmethod
    def suits(layer: Dense, machine: Machine) -> bool:
        window = layer.window
        return window is not None and window.group_stride == 1 and window.groups == layer.weights.shape[1]

    def _groups(self) -> int:
        return 1

    def _inputs(self, group: Index, row: Index, height: int, column: Index) -> list[Pointer]:
        return [x + column for x in super()._inputs(group, row, height, column)]

    def _factors(self, x: Pointer, columns: int) -> list[Value]:
        starts, length = range(0, columns, self.length), self.length
        return [(x + start).load(min(length, columns - start)).filled(length, 0) for start in starts]


class _Sparse(_Tiles):
    """After a Relu, each row takes only its inputs that are not zero, and so does half of the work or less.

    Rows then share no load, so their weights must come from the nearest cache. A slab of the weights serves
    all the rows in turn, whose sums wait in the result for the next slab.
    """

    @staticmethod
    def suits(layer: Dense, machine: Machine) -> bool:
        """One row must keep the FMA units busy, and a slab of wider vectors would not fit in the cache."""
        (depth, width), window = layer.weights.shape, layer.window
        run, stride = window.terms[-1] if window else (depth, 1)
        wide = machine.vector_bytes == 32 and width * layer.dtype.itemsize >= SUMS_IN_FLIGHT * 32
        plain = run >= SLAB_DEPTH // 2 and stride == 1 and not (window and window.groups > 1)
        return wide and plain and layer.may_skip_zeros

    def _lengths(self) -> tuple[int, int]:
        """One panel has all the columns. An odd number of cache lines spreads a slab over the whole cache."""
        length, line = (size // self.layer.dtype.itemsize for size in (32, ALIGNMENT))
        self.span = length * _even_share(math.ceil(self.columns / length), SLAB_VECTORS)
        return length, (math.ceil(self.columns / line) | (self.span < self.columns)) * line

    def write(self) -> None:
        code, (*outer, (run, _)) = self.code, self.terms
        line_start = self.kernel.sequence(offsets_of(outer))
        with code.loop(0, self.depth // run) as line:
            for start, count in code.chunks(run, SLAB_DEPTH):
                x, first = self.x + line_start(line.index) + start, code.index(line.index * run + start)
                for column, columns in code.chunks(self.columns, self.span):
                    with code.loop(0, self.rows) as row:
                        self._slab(x + self.start(row.index), first, count, row.index, column, columns)

    def _slab(self, x: Pointer, first: Value, count: int, row: Index, column: Index, columns: int) -> None:
        """Add `count` terms from the `first` on to some of a row's sums."""
        code, length, place = self.code, self.length, row * self.width + column
        y, weights = self.ends[self.kernel.step.result] + place, self.weights + column + first * self.panel
        if self.layer.weights.nbytes > CACHED_BYTES and isinstance(row, Value):
            with code.when(row > 0):  # while the slab is at hand, each row sends for two lines of the next
                for line in (0, 1):
                    ahead = weights + (row * 2 % SLAB_DEPTH + (count + line)) * self.panel
                    for start in range(0, columns, ALIGNMENT // self.layer.dtype.itemsize):
                        (ahead + start).prefetch()
        kept = {start: range(min(length, columns - start)) for start in range(0, columns, length)}
        begun = (first > 0).splat(length)
        sums = [select(begun, (y + start).load(len(kept[start])).filled(length, 0), 0) for start in kept]
        with code.loop(0, count, 1, sums, nonzero=x) as k:
            k.carried = self._sum(k.carried, [x + k.index], weights + k.index * self.panel, columns, ())
        with code.when(first + count < self.depth):
            for start, total in zip(kept, k.carried, strict=True):
                (y + start).store(total.shuffle(kept[start]))
        with code.when((first + count).equals(self.depth)):
            for start, total in zip(kept, k.carried, strict=True):
                bias = (self.bias + column + start).load(length)
                self.finish((total + bias).shuffle(kept[start]), place, start)


class _DotProducts(_Layer):
    """For a narrow layer: vectors run along the inputs, and are folded at the end."""

    @staticmethod
    def suits(layer: Dense, machine: Machine) -> bool:
        return layer.is_narrow

    def write(self) -> None:
        kernel, code, rest = self.kernel, self.code, self.depth % PARTS
        columns = np.pad(self.layer.weights.T, [(0, 0), (0, -self.depth % PARTS)])
        weights = kernel.constant(kernel.memory.copy("weights", columns))
        bias = kernel.constant(kernel.memory.copy("bias", self.layer.biases))
        fitting = (
            kernel.machine.registers * kernel.machine.vector_bytes // (PARTS * self.layer.dtype.itemsize)
        )
        together = _even_share(self.width, max(1, fitting - 2))
        with code.loop(0, self.rows, name="row") as row:
            x = self.x + row.index * self.depth
            for column, count in code.chunks(self.width, together):
                lines = [weights + (column + j) * columns.shape[1] for j in range(count)]
                zeros = [code.constant(0, self.layer.dtype, PARTS)] * count
                with code.loop(0, self.depth - rest, PARTS, zeros, name="k") as k:
                    k.carried = self._accumulate(k.carried, x, lines, k.index, PARTS)
                sums = self._accumulate(k.carried, x, lines, self.depth - rest, rest) if rest else k.carried
                total = fold(operator.add, sums) + (bias + column).load(count)
                self.finish(total, row.index * self.width + column)

    def _accumulate(
        self, sums: Sequence[Value], x: Pointer, lines: Sequence[Pointer], k: Index, count: int
    ) -> list[Value]:
        inputs = (x + k).load(count).filled(PARTS, 0)
        return [inputs.fma((line + k).load(PARTS), total) for line, total in zip(lines, sums, strict=True)]
