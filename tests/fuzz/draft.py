"""A kernel while it is being written: its text, its arguments, and the tiles that are in scope.

Every tile carries a bound on its magnitude. A float with a finite bound holds an integer, and generators keep sums and
products small enough to be exact, so no result depends on the order of a sum or on whether a multiply is fused.
"""

import math
from contextlib import contextmanager
from typing import NamedTuple


class Kind(NamedTuple):
    """`exact` is the magnitude up to which it holds every integer, and `largest` its greatest finite magnitude."""

    name: str
    family: str
    bits: int
    exact: int
    largest: float

    def __str__(self):
        return f"tl.{self.name}"

    @property
    def is_float(self):
        return self.family == "float"

    @property
    def is_fp8(self):
        return self.is_float and self.bits == 8


INT32, INT64, INT16, INT8 = SIGNED = [
    Kind(f"int{bits}", "int", bits, 2 ** (bits - 1) - 1, 2 ** (bits - 1)) for bits in (32, 64, 16, 8)
]
UINT32, UINT64, UINT16, UINT8 = UNSIGNED = [
    Kind(f"uint{bits}", "uint", bits, 2**bits - 1, 2**bits - 1) for bits in (32, 64, 16, 8)
]
FP32, FP16, BF16, FP64 = FLOATS = [
    Kind("float32", "float", 32, 2**24, 3e38),
    Kind("float16", "float", 16, 2**11, 65504),
    Kind("bfloat16", "float", 16, 2**8, 3e38),
    Kind("float64", "float", 64, 2**53, 1e308),
]
E4M3, E5M2 = FP8 = [Kind("float8e4nv", "float", 8, 16, 448), Kind("float8e5", "float", 8, 8, 57344)]
BOOL = Kind("int1", "bool", 8, 1, 1)
INTEGERS = [INT32, *SIGNED, *UNSIGNED]
NUMBERS = [INT32, FP32, *FLOATS, *SIGNED, *UNSIGNED]
KINDS = [*NUMBERS, *FLOATS, *FP8, BOOL]

# The bound of a float that may hold anything: a fraction, a subnormal, an infinity or a NaN.
WILD = math.inf


class Tile(NamedTuple):
    """`text` is a name or an expression that needs no brackets. `origin` identifies it while a program shrinks."""

    text: str
    kind: Kind
    shape: tuple
    bound: float
    origin: str = ""

    def __str__(self):
        return self.text


def convert(tile, kind):
    """A cast whose result is defined."""
    if tile.kind is kind:
        return tile
    if tile.kind.is_fp8 and (kind.is_fp8 or not kind.is_float):
        tile = tile._replace(text=f"{tile}.to(tl.float32)", kind=FP32)
    if kind is BOOL:
        return tile._replace(text=f"({tile} != 0)", kind=BOOL, bound=1)
    if kind.is_float:
        text = f"{tile}.to(tl.float32)" if kind.is_fp8 and tile.kind not in (FP32, FP16, BF16) else tile.text
        bound = tile.bound if tile.bound <= kind.exact else tile.bound * 1.25
        return tile._replace(text=f"{text}.to({kind})", kind=kind, bound=bound if bound <= kind.largest else WILD)
    if tile.kind.is_float and (kind.family == "uint" or tile.bound > kind.exact):
        if tile.bound > INT32.exact:
            tile = tile._replace(text=f"tl.where(tl.abs({tile}) < 60000.0, {tile}, 3.0)", bound=60000)
        return convert(convert(tile, INT32), kind)
    kept = tile.bound <= kind.exact and (kind.family == "int" or tile.kind.family in ("uint", "bool"))
    return tile._replace(text=f"{tile}.to({kind})", kind=kind, bound=tile.bound if kept else kind.largest)


def tame(tile, bound):
    """The same kind, within `bound`. A remainder, unlike a clamp, keeps depending on every element."""
    bound = int(min(bound, tile.kind.exact - 1, 1000)) if tile.bound > bound else None
    if bound is None:
        return tile
    whole = convert(tile, INT32) if tile.kind.is_float else tile
    return convert(whole._replace(text=f"({whole} % {bound + 1})", bound=bound), tile.kind)


def along(text, axis, rank):
    """A vector, placed on one axis of a tile."""
    return text if rank == 1 else f"{text}[{', '.join(':' if at == axis else 'None' for at in range(rank))}]"


class Draft:
    """`arguments` are in the form that `harness.py` reads. `counters` are the enclosing loops' (name, low, high)."""

    def __init__(self, choices):
        self.choices = choices
        self.pick, self.chance, self.between = choices.pick, choices.chance, choices.between
        self.lines, self.arguments, self.tiles, self.counters = [], {}, [], []
        self.unused = set()
        self.grid = (1,)
        # Aligned, with large blocks, as tuned kernels are. A compiler's fast paths need all of that at once.
        self.tidy = False
        # Tidy, and with nothing in its loops that keeps a load from running ahead.
        self.tuned = False
        # Whether every operand of a dot is gathered, which leaves a producer nothing for TMA.
        self.gathers = False
        # Where there are several, the kernel's variable `batch` tells which one a program works on.
        self.batches = 1
        # The block sizes of a dot template.
        self.blocks = []
        # The number of warps, where a template needs one.
        self.warps = None
        self.depth = 1
        self._names = 0

    def name(self, prefix):
        self._names += 1
        return f"{prefix}{self._names}"

    def write(self, *lines):
        self.lines += ["    " * self.depth + line for line in lines]

    def let(self, prefix, text):
        name = self.name(prefix)
        self.write(f"{name} = {text}")
        return name

    def define(self, text, kind, shape, bound):
        limit = (WILD if bound > kind.largest else bound) if kind.is_float else min(bound, kind.largest)
        return self.adopt(self.let("v", text), kind, shape, limit)

    def adopt(self, name, kind, shape, bound):
        tile = Tile(name, kind, tuple(shape), bound, self.choices.unique())
        self.tiles.append(tile)
        self.unused.add(tile.origin)
        return tile

    @contextmanager
    def block(self, header):
        """What is defined inside is out of scope afterwards."""
        self.write(header)
        self.depth += 1
        tiles, counters, length = len(self.tiles), len(self.counters), len(self.lines)
        yield
        if len(self.lines) == length:
            self.write("pass")
        self.depth -= 1
        del self.tiles[tiles:], self.counters[counters:]

    def number(self, value, runtime=0.5):
        """An integer, as a literal or as an argument."""
        if not self.chance("runtime", runtime):
            return str(value) if value >= 0 else f"({value})"
        name = self.name("n")
        self.arguments[name] = value
        return name

    def buffer(self, prefix, kind, size, bound, misalign=0.15):
        """Random elements within `bound`; any bits at all where that is beyond what `kind` holds exactly."""
        name = self.name(prefix)
        self.arguments[name] = {
            "dtype": kind.name,
            "size": max(size, 1),
            "bound": bound if bound < kind.exact else None,
            "seed": self.choices.noise(),
            "offset": self.pick("offset", [1, 2, 4, 3]) if self.chance("misaligned", misalign * (not self.tidy)) else 0,
        }
        return name

    def table(self, values):
        name = self.name("table")
        self.arguments[name] = {"dtype": "int32", "size": len(values), "values": values, "offset": 0}
        return name

    def alias(self, name):
        """The same pointer: the argument itself, another for the same tensor, or one for a short view within it."""
        if not self.chance("alias", 0.5):
            return name
        other = self.name("same")
        self.arguments[other] = {"alias": name}
        start = self.pick("view", [0, 0, 16, 64, 1])
        if not 0 < start < self.arguments[name]["size"]:
            return other
        self.arguments[other]["view"] = start
        return f"({other} - {start})"

    def maybe_barrier(self):
        """A program sees its own accesses in order, whether or not it asks to."""
        self.write(*["tl.debug_barrier()"] * self.chance("barrier", 0.25))

    def shape(self, ranks=(1, 1, 2, 2, 2, 3), largest=4096):
        rank = self.pick("rank", ranks)
        extents = {1: [4, 1, 2, 16, 32, 64, 128, 256, 512, 1024, 2048], 2: [2, 1, 4, 8, 16, 32, 64, 128]}
        shape = [self.pick("extent", extents.get(rank, [2, 1, 4, 8, 16, 32])) for _ in range(rank)]
        while math.prod(shape) > largest:
            shape[shape.index(max(shape))] //= 2
        return tuple(shape)

    def source(self):
        return "\n".join([f"def kernel({', '.join(self.arguments)}):", *(self.lines or ["    pass"]), ""])
