"""The table of the cases that `check` runs. An entry that does not suit a contract yields nothing."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import combinations, islice, product
from math import prod

import numpy as np

from labkit import dtypes
from labkit.cases import values
from labkit.cases.builder import Builder, Sizes, with_operand, with_params
from labkit.cases.case import IN_PLACE, ArraySpec, Case, Kind, Tag
from labkit.cases.drawing import takes_family
from labkit.cases.hard_inputs import in_every_input, takers, with_rare_nan
from labkit.cases.hard_rows import AT_THE_LIMITS, DECIDING, EXTREME_PAIRS, USUAL, HardRows, hard_rows
from labkit.cases.jumps import at_jumps
from labkit.cases.parameter_values import other_params
from labkit.layout import VECTOR_BYTES, Shape
from labkit.spec.contract import RANKS
from labkit.spec.dimensions import LEADING, names_of, shape_of

Entry = Callable[[Builder], Iterable[Case]]
KINDS: list[tuple[Kind, Entry]] = []  # of two equal cases, the earlier kind's is kept

_LAYER_DIMS = 4  # as in attention or a convolution
_LARGE = 2**20 + 37
_MOST_WORK = 1 << 26  # the product of all the sizes, past which a reference may take minutes
_ROW_LENGTHS = (2, 67, 1032)  # a thread's, a warp's and a block's work; the last takes whole vectors
_LONG_ROW = 8200
_MANY_ROWS = 269  # for more than one wave of 256 blocks
# The shape of the result, and of the operand that is broadcast to it.
_BROADCASTS: tuple[tuple[Shape, Shape], ...] = (
    ((40, 64), (64,)),
    ((129, 37), (37,)),
    ((19, 21), (19, 1)),
    ((70, 3), (3,)),
    ((65_539, 2), (2,)),  # more rows than a grid has blocks along y
    ((9, 5), ()),
    ((2, 3, 2, 3, 2, 5), (3, 1, 3, 1, 5)),
    ((4, 1, 48), (5, 1, 33, 1)),  # and the other way too
)
_ROWS = Tag.EXTREME | Tag.ONE_CALL | Tag.EACH_AXIS
_STRIDES = "only when an array is not dense: are strides ignored? If that is meant, say so with lk.dense_only"
_TILES = "only when several dimensions are each larger than a tile"
_SCALARS = "only with some scalars: are they converted once, and to the right type?"
_PARAMETER = "only where a parameter is not at its default: is it ignored?"
_UNREAD = (
    "only when a few inputs are NaN: does the kernel multiply an element by zero where it should skip it?"
)
_SPECIAL = "only on special values: is a subnormal flushed to zero, or an overflow saturated?"
_FP8 = "only near fp8's ties: does it round once, and to the nearest even?"
_JUMPS = (
    "only at the reference's thresholds or ties: is `<` written for `<=`, or a half rounded away from zero?"
)
_HUGE = "only past 2^31 elements or bytes: an index is too narrow"


def kind(name: str, tags: Tag = Tag.NONE, hint: str = "") -> Callable[[Entry], Entry]:
    """`hint` is given where only cases of this kind fail."""

    def register(entry: Entry) -> Entry:
        KINDS.append((Kind(name, tags, hint), entry))
        return entry

    return register


# Sizes.


@kind("examples", Tag.EXAMPLE | Tag.EXTREME | Tag.ONE_CALL, "only at the examples' own shapes")
def examples(b: Builder) -> Iterator[Case]:
    if b.contract.origin:
        yield b.maker.example(b.dtypes, values="whole range", seed=b.seed)


@kind("dense", Tag.EACH_AXIS)
def awkward_sizes(b: Builder) -> Iterator[Case]:
    """Each dimension around the widths of vectors, warps and blocks."""
    longest = 4097 if b.row_dims else min(16_385, _LARGE // b.growth)
    sizes = sorted({2**power + step for power in range(1, 15) for step in (-1, 0, 1)})
    for name in b.names:
        # No model has zero heads, and PyTorch's attention would end the process on them.
        empty = [0] if len(b.names) < _LAYER_DIMS or name == b.names[0] else []
        yield from (
            b.sized({name: n}) for n in b.lengths(name, (*empty, *(n for n in sizes if n <= longest)))
        )
    yield b.sized(dict.fromkeys(b.names, 1))
    for name, listed in b.rules.listed.items():
        yield from (b.sized(b.unequal(odd=True) | {name: size}) for size in listed)


@kind("tiles", Tag.TILED | Tag.EXTREME | Tag.EACH_AXIS, _TILES)
def past_a_tile(b: Builder) -> Iterator[Case]:
    if not b.is_flat:
        names = [name for name in b.names if name not in b.rules.listed]
        for together in combinations(names, len(names) if len(names) <= 3 else 2):
            yield b.sized({name: 131 + 2 * i for i, name in enumerate(together)})


@kind("large", Tag.TILED | Tag.EACH_AXIS, "only on the case of over a million elements")
def large(b: Builder) -> Iterator[Case]:
    rank = max(sum(len(dim.names) or 1 for dim in dims) for dims in b.dims)
    side = int((_LARGE // b.growth) ** (1 / max(1, rank))) + 1
    free = [name for name in b.names if name not in b.rules.listed]
    most = _MOST_WORK / prod(b.rules.listed[name][-1] for name in b.names if name not in free)
    if free and side ** len(free) > most:
        side = int((most / 4) ** (1 / len(free))) + (3 if len(b.names) <= 4 else 0)
    yield b.sized(dict.fromkeys(b.names, side))
    if b.is_flat and not b.contract.pointwise:  # it may take no vector
        yield b.shaped((1025, 1025))


@kind("dense", Tag.EACH_AXIS)
def ranks(b: Builder) -> Iterator[Case]:
    shapes: list[Shape] = [(), (1, 1), (5, 7), (2, 3, 4)]
    if b.is_flat:  # an entry is then one element, and not a row
        shapes[2:] = [(2, 0, 3), (7, 33), (3, 5, 7), (2, 3, 4, 5), (2, 3, 2, 3, 5), (3, 2, 3, 2, 2, 5)]
    return (b.sized(b.unequal(odd=True) | {LEADING: shape}) for shape in shapes if LEADING in b.names)


@kind("dense")
def squares(b: Builder) -> Iterator[Case]:
    """A chain may need as many rows as columns."""
    if b.contract.broadcasts and not b.contract.pointwise and LEADING in b.names:
        yield from (b.ending_in(side, side) for side in (33, 67))


@kind("long", _ROWS)
def long_rows(b: Builder) -> Iterator[Case]:
    """Past a grid's y dimension and 16-bit counts, past Triton's largest block, and as vocabularies are."""
    for name in (name for name in b.row_dims if name not in b.rules.listed):
        lengths = {65_539: "near one", 131_075: "spike last"}
        if name in b.inner:
            lengths |= {32_000: "spike first", 50_257: "near one", 128_256: "spike last"}
        if not _has_free_rows(b, name):
            yield from (b.sized({name: size}) for size in lengths)
            continue
        yield from (b.sized({name: size}, HardRows(family, name)) for size, family in lengths.items())
        if name in b.inner:
            others = [other for other in b.names[:2] if other != name]
            yield from (b.sized({other: _MANY_ROWS, name: 4104}) for other in others[:1])
            # One masked row alone may be one that a loss ignores.
            yield from (b.rows(name, 65_544, HardRows(family, name)) for family in ("assorted", "masked"))


# Values.


@kind("dense")
def special_values(b: Builder) -> Iterator[Case]:
    if not b.contract.by_rows:
        yield b.sized(dict.fromkeys(b.names[-1:], max(64, 8192 // b.growth)), "special")


@kind("special values", Tag.EXTREME | Tag.ONE_CALL, _SPECIAL)
def special_values_of_an_exact_op(b: Builder) -> Iterator[Case]:
    """Right kernels differ on them only where they round or sum. A long row's maximum is always NaN."""
    call = b.whole_call(b.whole(b.sized({}))) if b.contract.by_rows else None
    floats = [x for x in call.outputs if dtypes.kind(x.dtype) in "fc"] if call else []
    if floats and all(x.is_exact for x in floats):
        many = _ROW_LENGTHS[-1]
        for name in names_of([dims[-1:] for dims in b.dims]):
            yield b.rows(name, many, "special")
        yield b.sized(dict.fromkeys(b.names[:1], many) | dict.fromkeys(b.names[1:], 2), "special")


@kind("fp8 ties", Tag.EXTREME | Tag.ONE_CALL, _FP8)
def fp8_ties(b: Builder) -> Iterator[Case]:
    case = b.sized(dict.fromkeys(b.names[-1:], 2048), "fp8 ties")
    if (call := b.call(case)) and any(x.dtype in dtypes.FP8 for x in call.outputs):
        yield case


@kind("jumps", Tag.EXTREME | Tag.ONE_CALL, _JUMPS)
def jumps(b: Builder) -> Iterator[Case]:
    return at_jumps(b)


@kind("hard rows", _ROWS)
def rows_that_outgrow_registers(b: Builder) -> Iterator[Case]:
    """And then shared memory: kernels change their method at these lengths."""
    for name, size in product(b.row_dims, (5120, 8191, 8192, 12_288, 16_383, 16_384, 16_385)):
        if name in b.inner:
            yield b.sized({name: size}, HardRows("spike last", name) if _has_free_rows(b, name) else None)


def _has_free_rows(b: Builder, name: str) -> bool:
    """Not if only indices have that dimension, or inputs with a `values` function."""
    return any(not callable(x.values) for x, _ in b.holders(name)[0])


@kind("hard rows", _ROWS)
def hard_values(b: Builder) -> Iterator[Case]:
    """In all the operands of the highest rank that have the dimension, and then in each alone."""
    for name in b.row_dims:
        highest, lower = b.holders(name)
        for family in USUAL:
            takers = [x.name for x, dtype in highest if takes_family(x, dtype, family)]
            yield from (b.rows(name, n, HardRows(family, name)) for n in _row_lengths(b, name) if takers)
            if len(highest) > 1 and name in b.inner:
                yield from (b.rows(name, 67, HardRows(family, name, operand)) for operand in takers)
        for x, dtype in lower:
            if takes_family(x, dtype, "tied"):  # a weight with zeros
                yield b.rows(name, 67, HardRows("tied", name, x.name))


@kind("hard rows", _ROWS)
def one_element_decides(b: Builder) -> Iterator[Case]:
    """For an op that gives bools or integers, as a test or a count does."""
    call = b.call(b.sized({}))
    if call and any(dtypes.kind(x.dtype) in "biu" for x in call.outputs):
        for name, family in product(b.row_dims, DECIDING):
            lengths = (*_row_lengths(b, name), 131_075) if b.holders(name)[0] else ()
            yield from (b.rows(name, length, HardRows(family, name)) for length in lengths)


@kind(
    "all zero", Tag.EXTREME | Tag.ONE_CALL, "only where all is zero: does the kernel divide by a scale of 0?"
)
def nothing_to_scale(b: Builder) -> Iterator[Case]:
    """Rows of zeros fill no block, and no whole tensor."""
    case = b.sized(b.unequal(odd=False), "all zero")
    if (call := b.call(case)) and call.quantises:
        yield case


@kind("hard rows", _ROWS)
def hard_integers(b: Builder) -> Iterator[Case]:
    """The longest sum passes 2^32 in 16-bit integers, and what float32 counts in 8-bit ones."""
    for name in b.row_dims:
        if any(dtypes.kind(dtype) in "iu" for _, dtype in b.holders(name)[0]):
            yield from (b.rows(name, length, "whole range") for length in _row_lengths(b, name))
            for family, length in product(AT_THE_LIMITS, (67, 262_147)):
                yield b.rows(name, length, HardRows(family, name))


def _row_lengths(b: Builder, name: str) -> tuple[int, ...]:
    return tuple(b.lengths(name, (*_ROW_LENGTHS, _LONG_ROW) if name in b.inner else _ROW_LENGTHS))


@kind("hard rows", _ROWS)
def hard_values_of_a_fixed_length(b: Builder) -> Iterator[Case]:
    """Rows whose length is written as a number, as in x[n, 128]."""
    if b.contract.by_rows and any(dims and not dims[-1].names for dims in b.dims):
        yield from (b.sized(dict.fromkeys(b.names[:1], 5), family) for family in USUAL)


@kind("hard rows", _ROWS)
def hard_values_in_every_input(b: Builder) -> Iterator[Case]:
    return (case for family in USUAL if family != "masked" for case in in_every_input(b, family))


@kind("hard rows", _ROWS | Tag.MAY_MASK_ALL)
def masks_in_every_input(b: Builder) -> Iterator[Case]:
    return in_every_input(b, "masked")


@kind("hard rows", _ROWS, _UNREAD)
def nan_that_is_not_read(b: Builder) -> Iterator[Case]:
    return with_rare_nan(b)


@kind("hard rows", _ROWS)
def special_rows(b: Builder) -> Iterator[Case]:
    if (family := b.contract.special_rows) and b.dtypes[0] in dtypes.FLOATS:
        for name, length in product(b.row_dims, (67, 1032)):
            yield b.sized(dict.fromkeys(b.names, EXTREME_PAIRS) | {name: length}, HardRows(family, name))


@kind("hard rows", Tag.EXTREME | Tag.ONE_CALL | Tag.MAY_SATURATE)
def infinity_in_every_input(b: Builder) -> Iterator[Case]:
    for name, _, _ in takers(b, "infinite") if b.contract.by_rows else ():
        yield b.sized(b.unequal(odd=True), HardRows("infinite", None, name))


@kind("hard rows", Tag.EXTREME | Tag.ONE_CALL)
def each_pair_of_extremes(b: Builder) -> Iterator[Case]:
    """Alone, for a reduction of everything."""
    if b.contract.special_rows == "extremes" and b.dtypes[0] in dtypes.FLOATS:
        yield from (b.ending_in(1, 67 + pair, values="extremes") for pair in range(EXTREME_PAIRS))


@kind("long", Tag.EXTREME | Tag.ONE_CALL)
def decided_at_the_end(b: Builder) -> Iterator[Case]:
    """For an op that gives one number: the last of two million elements decides it."""
    if b.row_dims and (names := names_of([max(b.dims, key=len)])):
        case = b.sized({names[0]: _MANY_ROWS} | {names[-1]: _LONG_ROW * (1 if names[1:] else _MANY_ROWS)})
        if (call := b.call(case)) and any(x.shape == () for x in call.outputs):
            yield from (replace(case, values=family) for family in ("lone last", "hole last"))


@kind("hard rows", Tag.EXTREME | Tag.ONE_CALL)
def hard_cotangents(b: Builder) -> Iterator[Case]:
    """Terms near one show a narrow accumulator, so they come at every length. No cotangent is infinite."""
    cases = [*long_rows(b), *hard_values(b), *hard_integers(b)] if b.cotangents else []
    for case in map(b.whole, b.along_each_axis(cases)):
        rows = hard_rows(case.values)
        if rows and not rows.operand and rows.family in (*USUAL, *AT_THE_LIMITS) and rows.family != "masked":
            for operand, cotangent in zip(b.cotangents, case.operands, strict=False):
                if rows.family == "near one" or _ROW_LENGTHS[-1] in cotangent.shape:
                    yield replace(case, values=str(rows._replace(operand=operand.name)))


# Layouts.


@kind("misaligned", Tag.EACH_AXIS)
def misaligned(b: Builder) -> Iterator[Case]:
    """Each array, `out`, and all of them together, at every address between two vectors."""
    odd, case = b.sized(b.unequal(odd=True)), b.sized(b.unequal(odd=False))
    if not b.is_flat:  # rows that start at every address
        yield from (with_operand(odd, slot, layout="offset") for slot in b.slots)
        yield replace(odd, out="offset")
    narrowest = min(x.dtype.itemsize for x in case.arrays)
    for skip in range(1, max(2, VECTOR_BYTES // narrowest)):
        layout, together = "offset" if skip == 1 else f"offset:{skip}", case
        for slot in b.slots:
            if skip == 1 or skip * case.operands[slot].dtype.itemsize < VECTOR_BYTES:
                yield with_operand(case, slot, layout=layout)
            together = with_operand(together, slot, layout=layout)
        yield replace(case, out=layout)
        yield replace(together, out=layout)


@kind("not dense", Tag.IRREGULAR | Tag.EACH_AXIS, _STRIDES)
def views(b: Builder) -> Iterator[Case]:
    odd, whole = b.sized(b.unequal(odd=True)), b.sized(b.unequal(odd=False))
    for slot in b.slots:
        for layout in ("strided", "reversed", "transposed", "cropped"):
            yield with_operand(odd, slot, layout=layout)
        # A vector with a stride, or rows that take whole vectors while their pitch does not.
        for layout in ("strided", "reversed") if b.is_flat else ("cropped",):
            yield with_operand(whole, slot, layout=layout)
    # All the arrays in one layout, which a kernel may take for dense, and then each in another.
    layouts = ("transposed", "cropped", "strided")
    for first, step in ((0, 0), (1, 0), (0, 1)) if len(b.slots) > 1 else ():
        case = odd
        for i, slot in enumerate(b.slots):
            case = with_operand(case, slot, layout=layouts[(first + step * i) % len(layouts)])
        yield case
    yield from (replace(odd, out=layout) for layout in layouts)
    if b.is_flat:  # a vector, whole tiles, and images
        yield replace(whole, out="strided")
        yield with_operand(b.shaped((128, 144)), b.slots[-1], layout="transposed")
        yield with_operand(b.shaped((2, 3, 9, 11)), b.slots[0], layout="permuted:0,2,3,1")


@kind("not dense", Tag.IRREGULAR, _STRIDES)
def views_of_cotangents(b: Builder) -> Iterator[Case]:
    for case, slot in product(map(b.whole, _samples(b)), range(len(b.cotangents))):
        for layout in ("strided", "reversed", "transposed", "cropped"):
            yield with_operand(case, slot, layout=layout)


@kind("misaligned")
def misaligned_cotangents(b: Builder) -> Iterator[Case]:
    for case, slot in product(map(b.whole, _samples(b)), range(len(b.cotangents))):
        yield with_operand(case, slot, layout="offset")


def _samples(b: Builder) -> list[Case]:
    """In the first, no two dimensions are alike."""
    longest = 16_385 if b.is_flat else 4097
    return [*(b.sized(b.unequal(odd)) for odd in (True, False)), *(b.sized({n: longest}) for n in b.names)]


@kind("in place", Tag.IN_PLACE, "only when `out` is an input: is something read after it was written?")
def in_place(b: Builder) -> Iterator[Case]:
    """Each output on each input that is like it."""
    cases = list(map(b.whole, _samples(b)))
    if call := b.whole_call(cases[0]):
        inputs = [x for position, x in enumerate(call.arrays) if position not in call.overwritten]
        for (number, output), x in product(enumerate(call.returned), inputs):
            if x.layout and (output.dtype, output.shape) == (x.layout.dtype, x.layout.shape):
                yield from (replace(case, out=f"{IN_PLACE}{',' * number}{x.name}") for case in cases)


@kind("broadcast", Tag.IRREGULAR | Tag.OPTIONAL, "only when an operand is broadcast")
def broadcasts(b: Builder) -> Iterator[Case]:
    """Each array in turn is the small one."""
    count = len(b.arrays)
    for small in range(count) if count > 1 and b.contract.broadcasts else ():
        for full, part in _BROADCASTS:
            yield b.shaped(*(part if i == small else full for i in range(count)))
        if name := b.parameters.start:
            start = b.params.get(name, 0)
            full = (*[2] * (min(start, 8) if isinstance(start, int | np.integer) else 0), 5, 6, 7, 7)
            case = b.shaped(*((5, 6) if i == small else full for i in range(count)))
            yield with_params(case, {name: start})


@kind("broadcast", Tag.IRREGULAR | Tag.OPTIONAL, "only when an operand is broadcast")
def new_axes(b: Builder) -> Iterator[Case]:
    """A chain that gives an operand new axes, as in x + y[:, None], wants that one of a lower rank."""
    if not b.is_flat or b.contract.pointwise or len(b.arrays) < 2:
        return
    for call in islice(filter(None, (b.call(b.shaped((3,) * rank)) for rank in RANKS)), 2):
        rank, placed = len(call.outputs[0].shape or ()), [x.axes or () for x in call.arrays]
        moved = [axes != tuple(range(rank - len(axes), rank)) for axes in placed]
        for inner in ((7, 33), (67, 128), (130, 3)) if any(moved) else ():
            full = (*range(2, rank), *inner)
            parts = [tuple(full[axis] for axis in axes) for axes in placed]
            yield b.shaped(*(part if is_moved else full for part, is_moved in zip(parts, moved, strict=True)))


# Scalars and dtypes.


@kind("scalar", Tag.IRREGULAR | Tag.OPTIONAL, _SCALARS)
def scalars(b: Builder) -> Iterator[Case]:
    if b.is_flat:
        case, dtype = _among_scalars(b)
        for slot, operand in enumerate(b.contract.operands):
            if operand.role == "fill":
                yield with_operand(case, slot, ArraySpec(dtype, ()))
            elif slot in b.numbers and len(b.numbers) > 1:
                yield from (with_operand(case, slot, number) for number in values.scalars(dtype))
                if operand.role == "comparand" and dtype.kind in "iu":
                    yield with_operand(case, slot, 1 << 8 * dtype.itemsize)


@kind("fill value", Tag.OPTIONAL, _SCALARS)
def fill_values(b: Builder) -> Iterator[Case]:
    for slot, operand in enumerate(b.contract.operands):
        if operand.role == "fill" and b.is_flat:
            case, dtype = _among_scalars(b)
            yield from (with_operand(case, slot, number) for number in values.scalars(dtype))


def _among_scalars(b: Builder) -> tuple[Case, dtypes.DType]:
    case = b.shaped((67,), values="special")
    return case, dtypes.common(*([case.operands[slot].dtype for slot in b.numbers] or b.dtypes[:1]))


@kind("mixed dtypes", Tag.MIXED_DTYPES | Tag.IRREGULAR | Tag.OPTIONAL, "only with mixed dtypes")
def mixed_dtypes(b: Builder) -> Iterator[Case]:
    """The first operand with others in the next dtype, in far ones, or in float32 as a weight often is."""
    if not b.contract.broadcasts or len(b.dtypes) > 1:
        return
    for slot, operand in enumerate(b.contract.operands):
        if operand.role in ("mask", "index") and b.is_flat:
            for dtype in (dtypes.INT32, dtypes.INT64, dtypes.UINT8):
                yield with_operand(b.shaped((67,)), slot, dtype=dtype)
    own, count = b.mixes.index(b.dtypes[0]), len(b.mixes)
    seconds = {b.mixes[(own + step) % count] for step in (1, count // 3, -4)} | {dtypes.FLOAT32}
    for second in (x for x in b.mixes if x in seconds and x != b.dtypes[0] and len(b.numbers) > 1):
        case = b.shaped((8192,), values="special") if b.is_flat else b.sized(b.unequal(odd=False))
        for slot in b.numbers[1:]:
            case = with_operand(case, slot, dtype=second)
        yield case


# Parameters.


@kind("axis", Tag.EXTREME, "only with some values of the axis: is it ignored?")
def every_axis(b: Builder) -> Iterator[Case]:
    if b.free_axis and b.contract.by_rows:
        leading = {LEADING: (5, 7)} if LEADING in b.names else {}
        for case in (b.sized(b.unequal(odd=True) | leading), *(b.sized({name: 1031}) for name in b.names)):
            rank = max(len(x.shape) for x in case.arrays)
            yield from (with_params(case, {b.free_axis: axis}) for axis in range(-rank, rank))
        for case in _solids(b):
            yield from (with_params(case, {b.free_axis: axis}) for axis in range(3))


@kind("tiles", Tag.TILED | Tag.EXTREME, _TILES)
def solids(b: Builder) -> Iterator[Case]:
    for case in _solids(b):
        yield case
        yield with_operand(case, b.slots[0], layout="cropped")


def _solids(b: Builder) -> Iterator[Case]:
    """Along any of their axes: side by side in vectors and not, narrow and wide, few and many."""
    shapes = ((3, 21, 520), (3, 197, 64), (2, 1031, 3), (150, 5, 7), (300, 9, 49), (2, 3, 4099))
    return (b.ending_in(*shape) for shape in shapes if b.contract.broadcasts and LEADING in b.row_dims)


@kind("parameter", Tag.OPTIONAL, _PARAMETER)
def other_parameters(b: Builder) -> Iterator[Case]:
    cases = [b.shaped((9, 31), values="special")] if b.is_flat else list(_solids(b))
    for case, varied in product(cases, b.parameters.varied):
        if varied.keys().isdisjoint(b.params):
            yield with_params(case, varied)
    if b.is_flat and (name := b.parameters.dtype) and name not in b.params:
        operands = [x if isinstance(x, ArraySpec) else 3 for x in cases[0].operands]  # 3 fits every dtype
        yield from (
            with_params(replace(cases[0], operands=operands), {name: x.name}) for x in dtypes.ALL_BUT_FP8
        )


@kind("parameter", Tag.OPTIONAL | Tag.EXTREME | Tag.ONE_CALL | Tag.GUESSED, _PARAMETER)
def own_parameters(b: Builder) -> Iterator[Case]:
    """At one shape the default comes first and the other values follow, so that a cached value shows."""
    tried = filter(b.op.definition.parameters.are_tried, b.contract.signature.names)
    others = list(other_params(b.contract, b.params, [*tried, *b.contract.sizes, *b.needs.sizes]))
    for sizes, drawn in _where_parameters_show(b) if others else ():
        for params in ({}, *others):
            with suppress(Exception):  # a user's function may refuse a value in any way
                own = b.with_fixed(params)
                case = own.sized(sizes, drawn)
                own.contract.infer(case.layouts, case.params)
                yield own.whole(case)


def _where_parameters_show(b: Builder) -> Iterator[tuple[Sizes, object]]:
    """Sizes and values. A window needs a dimension that is longer, and an epsilon needs tiny rows."""
    if not b.row_dims:
        yield from ((b.unequal(odd), "signed" if odd else "wide") for odd in (True, False))
        return
    yield b.unequal(odd=False), "whole range" if b.dtypes[0] in dtypes.FLOATS else "signed"
    yield from (({name: 67}, "signed") for name in b.row_dims if name not in b.rules.listed)
    yield b.unequal(odd=True), "tiny"


# Past what 32 bits can count.


@kind("huge", Tag.HUGE | Tag.EXTREME | Tag.EACH_AXIS, _HUGE)
def huge_arrays(b: Builder) -> Iterator[Case]:
    """Each in turn, with a sign and without."""
    results = [x.dims for x in b.contract.outputs if x.dims is not None]
    for dims, count in product(dict.fromkeys([*b.dims, *results]), (2**31, 2**32)):
        names = [name for name in names_of([dims]) if name not in b.rules.listed]
        if names and set(names) <= set(b.row_dims):
            sizes = dict.fromkeys(names, 5) | {names[-1]: 32_771}
            others = prod(shape_of(dims, b.fitted(sizes | {names[0]: 1})))
            yield b.sized(sizes | {names[0]: count // max(others, 1) + 2}, "whole range")


@kind("huge", Tag.HUGE | Tag.EXTREME, _HUGE)
def huge_layouts(b: Builder) -> Iterator[Case]:
    if b.is_flat and b.parameters.huge:
        yield from (with_params(b.shaped((rows,)), b.parameters.huge) for rows in (65_537, 131_073))
    elif b.is_flat:
        yield from (b.shaped((size,)) for size in (2**31 - 2, 2**31 + 5, 2**32 + 5))
        few, matrix = b.shaped((3,)), b.shaped((65_537, 32_771))
        yield with_operand(few, b.slots[0], layout=f"strided:{2**30 // few.arrays[0].dtype.itemsize}")
        yield with_operand(matrix, b.slots[-1], layout="transposed")
        if len(b.slots) > 1:
            yield with_operand(matrix, b.slots[-1], shape=(32_771,))
