"""Integer arithmetic, bit operations, comparisons and moves."""

import numpy as np

from tests.ptx.decoder import instruction
from tests.ptx.memory import SHARED_WINDOW
from tests.ptx.warpgroup import TYPES

INTEGER = r"[su](?:16|32|64)"
BITS = r"b(?:16|32|64)"

_BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "rem": np.fmod,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,  # Towards zero.
}
_UNARY = {"neg": np.negative, "abs": np.abs, "not": np.invert}
_COMPARISONS = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),  # False for a NaN, as the others are.
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "num": lambda a, b: (a == a) & (b == b),
}
# These are true for a NaN: each is the opposite of one above.
_UNORDERED = {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt", "nan": "num"}


@instruction(rf"(add|sub|min|max|div|rem)\.({INTEGER})")
@instruction(rf"(and|or|xor)\.({BITS})")
def binary(threads, name, type, d, a, b):
    threads.write(d, type, _BINARY[name](threads.read(a, type), threads.read(b, type)))


@instruction(r"(neg|abs)\.(s16|s32|s64)")
@instruction(rf"(not)\.({BITS})")
def unary(threads, name, type, d, a):
    threads.write(d, type, _UNARY[name](threads.read(a, type)))


@instruction(r"(min|max)\.relu\.s32")
def clamp_at_zero(threads, name, d, a, b):
    threads.write(d, "s32", np.maximum(_BINARY[name](threads.read(a, "s32"), threads.read(b, "s32")), 0))


@instruction(rf"(?:mul|mad)\.(lo)\.({INTEGER})")
@instruction(r"(?:mul|mad)\.(hi|wide)\.([su](?:16|32))")
def multiply(threads, part, type, d, a, b, c=None):
    bits = _bits(type)
    wide = type if part == "lo" else f"{type[0]}{2 * bits}"
    product = np.multiply(threads.read(a, type), threads.read(b, type), dtype=TYPES[wide])
    if part == "hi":
        product >>= bits
    type = wide if part == "wide" else type
    threads.write(d, type, product if c is None else product + threads.read(c, type))


@instruction(r"mul\.hi\.([su]64)")
def multiply_high(threads, type, d, a, b):
    # NumPy has nothing wider, but Python has.
    threads.write(d, type, threads.read(a, type).astype(object) * threads.read(b, type).astype(object) >> 64)


@instruction(rf"(shl)\.({BITS})")
@instruction(rf"(shr)\.({BITS}|{INTEGER})")
def shift(threads, name, type, d, a, b):
    # As in PTX, NumPy's shift by the whole width leaves zeros, or the sign.
    amounts = np.minimum(threads.read(b, "u32"), _bits(type)).astype(TYPES[type])
    values = threads.read(a, type)
    threads.write(d, type, values << amounts if name == "shl" else values >> amounts)


@instruction(r"shf\.([lr])\.(wrap|clamp)\.b32")
def funnel_shift(threads, direction, mode, d, a, b, c):
    amounts = threads.read(c, "u32") % 32 if mode == "wrap" else np.minimum(threads.read(c, "u32"), 32)
    joined = _joined(threads, a, b)
    threads.write(d, "b32", joined << amounts >> 32 if direction == "l" else joined >> amounts)


@instruction(r"bfe\.([su](?:32|64))")
def extract_bits(threads, type, d, a, b, c):
    bits = _bits(type)
    start = threads.uniform(b, "u8")
    length = threads.uniform(c, "u8")
    at_top = threads.read(a, type) << max(bits - start - length, 0)
    threads.write(d, type, at_top >> max(bits - length, min(start, bits)) if length else 0)


@instruction(r"bfi\.(b32|b64)")
def insert_bits(threads, type, f, a, b, c, d):
    start = threads.uniform(c, "u8")
    field = TYPES[type].type((2 ** threads.uniform(d, "u8") - 1 << start) % 2 ** _bits(type))
    threads.write(f, type, threads.read(b, type) & ~field | threads.read(a, type) << start & field)


@instruction(r"lop3\.b32")
def look_up_bits(threads, d, a, b, c, table):
    """The bits of a, b and c number a bit of the truth table, with a's the highest."""
    a, b, c = (threads.read(operand, "b32") for operand in (a, b, c))
    rows = (row for row in range(8) if threads.uniform(table, "u8") >> row & 1)
    terms = ((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows)
    threads.write(d, "b32", sum(terms))


@instruction(r"prmt\.b32")
def permute_bytes(threads, d, a, b, c):
    places = np.arange(4, dtype=np.uint32)[:, None]
    selectors = threads.read(c, "b32") >> 4 * places
    chosen = _joined(threads, a, b) >> 8 * (selectors & 7) & 0xFF
    chosen = np.where(selectors & 8, (chosen >> 7) * 0xFF, chosen)  # The fourth bit asks for the byte's sign.
    threads.write(d, "b32", (chosen << 8 * places).sum(axis=0))


@instruction(rf"setp\.({'|'.join(_COMPARISONS | _UNORDERED)})(?:\.(and|or|xor))?\.({INTEGER}|{BITS}|f32|f16|bf16)")
@instruction(rf"setp\.({'|'.join(_COMPARISONS | _UNORDERED)})(?:\.(and|or|xor))?\.(f16x2|bf16x2)")
def compare(threads, name, combination, type, p, a, b, c=None):
    results = _COMPARISONS[_UNORDERED.get(name, name)](threads.read(a, type), threads.read(b, type))
    if name in _UNORDERED:
        results = ~results
    if isinstance(p, list) and results.ndim == 1:
        results = np.stack([results, ~results])
    threads.write(p, "pred", _BINARY[combination](results, threads.predicate(c)) if combination else results)


@instruction(r"(and|or|xor)\.pred")
def combine_predicates(threads, name, d, a, b):
    threads.write(d, "pred", _BINARY[name](threads.predicate(a), threads.predicate(b)))


@instruction(r"(mov|not)\.pred")
def move_predicate(threads, name, d, a):
    threads.write(d, "pred", threads.predicate(a) ^ (name == "not"))


@instruction(rf"selp\.({INTEGER}|{BITS}|f32)")
def select(threads, type, d, a, b, c):
    threads.write(d, type, np.where(threads.predicate(c), threads.read(a, type), threads.read(b, type)))


@instruction(rf"mov\.({INTEGER}|{BITS}|f32)")
def move(threads, type, d, a):
    """A list of registers is the parts of a value, the lowest first."""
    if isinstance(a, list):
        parts = threads.read(a, f"b{_bits(type) // len(a)}")
        threads.write(d, type, parts.T.copy().view(TYPES[type])[:, 0])
    elif isinstance(d, list):
        part = f"b{_bits(type) // len(d)}"
        threads.write(d, part, threads.read(a, type).copy().view(TYPES[part]).reshape(-1, len(d)).T)
    else:
        threads.write(d, type, threads.read(a, type))


@instruction(r"cvt\.([su](?:8|16|32|64))\.([su](?:8|16|32|64))")
def convert_integer(threads, to, source, d, a):
    # The register may be wider than the type, and is filled by extension.
    threads.write(d, f"{to[0]}64", threads.read(a, source).astype(TYPES[to]))


@instruction(r"cvta(\.to)?\.(global|param|shared)\.u64")
def convert_address(threads, from_generic, space, d, a):
    window = SHARED_WINDOW if space == "shared" else 0
    threads.write(d, "s64", threads.read(a, "s64") + (-window if from_generic else window))


def _bits(type):
    return TYPES[type].itemsize * 8


def _joined(threads, low, high):
    return threads.read(high, "b32").astype(np.uint64) << 32 | threads.read(low, "b32")
