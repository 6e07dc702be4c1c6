"""How each tool stores a quantised weight: one function each, and the table that lists them.

A function gives the f32 weight, or None if the tensors turn out not to be of its kind.
"""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ....format.dtypes import DTYPES, Array
from ....format.errors import FETCH_AGAIN, FormatError
from ....models.values import parse_json_object
from ...arrays.lazy import Constant, LazyArray, Transposed
from ...running.zip_members import pieces
from ...source import Source
from .arrays import Combined, Grid, Reshaped, Scaled, Unpacked, Viewed

FLOAT8 = [name for name, dtype in DTYPES.items() if dtype.is_float and dtype.block_bytes == 1]
FLOATS = [name for name, dtype in DTYPES.items() if dtype.is_float]
WORDS = ("i32", "u32", "i16", "i8", "u8", "i64")
E8M0 = DTYPES["f8_e8m0fnu"].array_dtype
_USUAL_TILE = 128
_MAX_SMALL_ELEMENTS = 1 << 20  # of a list that is read whole: it has at most one for each input

Settings = Mapping[str, Any]  # a quantization_config

_E2M1_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
E2M1 = Constant.of(np.concatenate([_E2M1_MAGNITUDES, -_E2M1_MAGNITUDES]))
_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
_HIGH_NIBBLE_FIRST = (1, 0, 3, 2, 5, 4, 7, 6)
_GPTQ_BITS = (2, 3, 4, 8)
_INT8_LIMIT = 127


class Parts:
    """The tensors whose names start with `stem`. `used` lists those that were taken."""

    def __init__(self, source: Source, stem: str) -> None:
        self._source, self.path, self.stem = source, source.path, stem
        self.used: list[str] = []

    def error(self, problem: str) -> FormatError:
        return FormatError(
            f"{self.path}: cannot expand the quantised '{self.stem:.200}': {problem}; "
            f"{FETCH_AGAIN}, or convert it without --dtype to keep it as it is"
        )

    def type_of(self, suffix: str) -> str | None:
        tensor = self._source.tensors.get(self.stem + suffix)
        return tensor.dtype.name if tensor else None

    def take(
        self,
        suffix: str,
        types: Collection[str] = DTYPES,
        shape: Sequence[int | None] | None = None,
    ) -> LazyArray:
        """Return a tensor that must be there. In `shape`, None stands for any length."""
        name = self.stem + suffix
        if not (tensor := self._source.tensors.get(name)):
            raise self.error(f"'{name:.200}' is missing")
        dtype = tensor.dtype
        if dtype.name not in types or dtype.is_quantized:
            raise self.error(f"its {suffix[1:] or 'type'} is {dtype}")
        found = tensor.shape
        wanted = found if shape is None else shape
        fits = len(wanted) == len(found) and all(
            length in (None, actual) for length, actual in zip(wanted, found, strict=True)
        )
        if not fits or 0 in found:
            expected = str(tuple(wanted)).replace("None", "any")
            raise self.error(f"its {suffix[1:]} has shape {found}, not {expected}")
        self.used.append(name)
        return tensor.array

    def values(self, array: LazyArray) -> Array:
        """Read a small tensor now, flat."""
        if math.prod(array.shape) > _MAX_SMALL_ELEMENTS:
            raise self.error(f"a list in it has over {_MAX_SMALL_ELEMENTS} items")
        return np.concatenate(list(pieces(array)))

    def unpacked(self, words: LazyArray, bits: int, length: int) -> Unpacked:
        if words.shape[-1] != packed_length(words, bits, length):
            raise self.error(f"{words.shape[-1]} words a row are not {length} codes of {bits} bits")
        return Unpacked(words, bits, length)

    def scales(self, suffix: str) -> LazyArray:
        """Take scales. As bytes, they are the exponents of powers of two."""
        array = self.take(suffix, (*FLOATS, "u8"))
        return Viewed(array, E8M0) if array.dtype == np.uint8 else array

    def grid(
        self, values: LazyArray, shape: tuple[int, ...], stated: Iterable[list[int]] = ()
    ) -> Grid:
        """Lay values over an array of `shape`. `stated` has the tiles that a config names.

        Each gives the sides along the last axes, so a group's size is a list of one.
        """
        counts = values.shape if math.prod(values.shape) > 1 else ()
        if len(counts) < len(shape) and counts == shape[: len(counts)]:  # one a tensor or a row
            counts += (1,) * (len(shape) - len(counts))
            values = Reshaped(values, counts)
        tiles = list(stated)
        tile = tuple(
            _side(length, count, [sides[axis] for sides in tiles if len(sides) >= -axis])
            for axis, length, count in zip(range(-len(shape), 0), shape, counts, strict=False)
        )
        if len(counts) != len(shape) or 0 in tile:
            raise self.error(f"it is unclear how {values.shape} scales cover {shape} weights")
        return Grid(values, tile)

    def grouped(self, values: LazyArray, suffix: str) -> Grid:
        """Lay (rows, groups) values over columns, given a tensor that has each column's group."""
        array = self.take(suffix, ("i32", "i64", "i16"), (None,))
        groups, count = self.values(array), values.shape[-1]
        if groups.min() < 0 or groups.max() >= count:
            raise self.error(f"its {suffix[1:]} names a group outside the {count} that it has")
        size = max(int(np.count_nonzero(groups == 0)), 1)
        in_order = np.array_equal(groups, np.arange(len(groups)) // size)
        return Grid(values, (1, size), None if in_order else array)


def packed_length(words: LazyArray, bits: int, length: int) -> int:
    return -(-length * bits // (8 * words.dtype.itemsize))


def _side(length: int, count: int, stated: Collection[int]) -> int:
    """Return the side of `count` tiles that cover `length`, or 0 if there is none or several."""
    if count in (1, length):
        return length // count
    guesses = [1 << power for power in range(length.bit_length())]
    guesses += [length // count] * (length % count == 0)
    sides = {side for side in stated or guesses if -(-length // side) == count}
    if not stated and _USUAL_TILE in sides:
        return _USUAL_TILE
    return sides.pop() if len(sides) == 1 else 0


def _sizes(stated: Any) -> list[int]:
    """Pick the positive integers out of a setting that is a number, a list or absent."""
    items = stated if isinstance(stated, list) else [stated]
    return [item for item in items if type(item) is int and 0 < item < 1 << 31]


def _gptq(parts: Parts, settings: Settings) -> LazyArray:
    words = Transposed(parts.take(".qweight", WORDS, (None, None)))
    outputs = words.shape[0]
    scales = Transposed(parts.take(".scales", FLOATS, (None, outputs)))
    zero_words = parts.take(".qzeros", WORDS, (scales.shape[1], None))
    # A config's `dynamic` gives single modules other widths, which their shapes tell.
    widths = [*_sizes(settings.get("bits")), *(_GPTQ_BITS if settings.get("dynamic") else ())]
    fitting = (b for b in widths if packed_length(zero_words, b, outputs) == zero_words.shape[1])
    if (bits := next(fitting, 0)) not in _GPTQ_BITS:
        raise parts.error(f"its qzeros are not {outputs} codes of {settings.get('bits')} bits")

    if parts.type_of(".g_idx"):
        grid, inputs = parts.grouped(scales, ".g_idx"), parts.take(".g_idx").shape[0]
    elif settings.get("desc_act") and scales.shape[1] > 1:
        raise parts.error("desc_act is set, but it has no g_idx")
    else:
        inputs = words.shape[1] * 8 * words.dtype.itemsize // bits
        grid = parts.grid(scales, (outputs, inputs), [_sizes(settings.get("group_size"))])
    zeros = Transposed(_gptq_zeros(zero_words, bits, outputs, settings))
    codes = parts.unpacked(words, bits, inputs)
    return Scaled(codes, grid, replace(grid, values=zeros), span=(0, (1 << bits) - 1))


def _gptq_zeros(words: LazyArray, bits: int, outputs: int, settings: Settings) -> LazyArray:
    """The first format stores each zero point less one, which its writers do in two ways."""
    if "gptq_v2" in (settings.get("checkpoint_format"), settings.get("format")):
        return Unpacked(words, bits, outputs)
    mask, size = (1 << bits) - 1, words.dtype.itemsize
    if "gptqmodel" in str(settings.get("meta")).lower() and 8 % bits == 0:
        # It subtracts from the whole word, so a zero point of 0 borrows from its neighbour.
        ones = ((1 << 8 * size) - 1) // mask
        return Unpacked(Combined(Viewed(words, np.dtype(f"u{size}")), np.add, ones), bits, outputs)
    return Combined(Combined(Unpacked(words, bits, outputs), np.add, 1), np.bitwise_and, mask)


def _awq(parts: Parts, settings: Settings) -> LazyArray:
    scales = parts.take(".scales", FLOATS, (None, None))
    groups, outputs = scales.shape

    def codes(suffix: str, rows: int | None) -> LazyArray:
        words = parts.take(suffix, ("i32",), (rows, None))
        return Transposed(replace(parts.unpacked(words, 4, outputs), order=_AWQ_ORDER))

    weights = codes(".qweight", None)
    sizes = [_sizes(settings.get(key)) for key in ("group_size", "q_group_size")]
    grid = parts.grid(Transposed(scales), weights.shape, sizes)
    return Scaled(weights, grid, replace(grid, values=codes(".qzeros", groups)), span=(0, 15))


def _float8(parts: Parts, settings: Settings) -> LazyArray | None:
    if parts.type_of("") not in FLOAT8:
        return None
    codes = parts.take("")
    if not codes.shape:
        raise parts.error("it has no axes")
    # Despite its name, a `scale_inv` multiplies, except in files that GPTQModel wrote.
    scales = parts.scales("_scale_inv" if parts.type_of("_scale_inv") else "_scale")
    grid = parts.grid(scales, codes.shape, [_sizes(settings.get("weight_block_size"))])
    return Scaled(codes, grid, divides=settings.get("weight_scale_semantics") == "inverse")


def _compressed_tensors(parts: Parts, settings: Settings) -> LazyArray:
    """The shapes tell which of the config's groups a module is in, so no target is matched."""
    groups = settings.get("config_groups")
    schemes = [
        group["weights"]
        for group in (groups.values() if isinstance(groups, dict) else ())
        if isinstance(group, dict) and isinstance(group.get("weights"), dict)
    ]
    sizes = [_sizes(s.get(key)) for s in schemes for key in ("group_size", "block_structure")]
    widths = sorted({bits for bits in _sizes([s.get("num_bits") for s in schemes]) if bits <= 8})
    scales = parts.scales(".weight_scale")
    if parts.type_of(".weight_packed") == "u8":
        return _packed_float4(parts, scales, sizes)

    if parts.type_of(".weight_packed"):
        words = parts.take(".weight_packed", ("i32",), (None, None))
        inputs = int(parts.values(parts.take(".weight_shape", WORDS, (2,)))[1])
        fitting = [bits for bits in widths if packed_length(words, bits, inputs) == words.shape[1]]
        if len(fitting) != 1:
            raise parts.error(f"its words are not {inputs} codes of one of the widths {widths}")
        bits = fitting[0]
        codes: LazyArray = Unpacked(words, bits, inputs)
        offset = 1 << bits - 1  # codes are signed, and this is added before they are packed
    else:
        codes = parts.take(".weight", ("i8", *FLOAT8), (None, None))
        bits, offset = max(widths, default=8), 0
    half = 1 << bits - 1
    span = (offset - half, offset + half - 1) if codes.dtype.kind in "iu" else None

    grid = parts.grid(scales, codes.shape, sizes)
    if parts.type_of(".weight_g_idx"):
        order = parts.take(".weight_g_idx", WORDS, codes.shape[1:])
        if parts.values(order).max() >= 0:  # it is all -1 until columns are reordered
            grid = replace(grid, groups=parts.grouped(grid.values, ".weight_g_idx").groups)
    if not parts.type_of(".weight_zero_point"):
        if schemes and all(scheme.get("symmetric") is False for scheme in schemes):
            raise parts.error("it is asymmetric, but has no weight_zero_point")
        return Scaled(codes, grid, offset=offset, span=span)
    if offset and parts.type_of(".weight_zero_point") == "i32":  # packed too, but down the rows
        rows, columns = grid.values.shape
        zero_words = Transposed(parts.take(".weight_zero_point", WORDS, (None, columns)))
        zeros: LazyArray = Transposed(parts.unpacked(zero_words, bits, rows))
        offset = 0
    else:
        zeros = parts.take(".weight_zero_point", (*WORDS, *FLOATS), scales.shape)
        zeros = Reshaped(zeros, grid.values.shape)
    return Scaled(codes, grid, replace(grid, values=zeros), offset, span=span)


def _packed_float4(parts: Parts, scales: LazyArray, sizes: list[list[int]]) -> LazyArray:
    pairs = parts.take(".weight_packed", ("u8",), (None, None))
    codes = Unpacked(pairs, 4, 2 * pairs.shape[1])
    grid = parts.grid(scales, codes.shape, sizes)
    if parts.type_of(".weight_global_scale") or parts.type_of(".weight_scale") == "f8_e4m3fn":
        divisor = parts.grid(parts.scales(".weight_global_scale"), grid.values.shape)  # NVFP4
        grid = replace(grid, values=Scaled(grid.values, divisor, divides=True))
    return Scaled(codes, grid, table=E2M1)


def _bitsandbytes_4bit(parts: Parts, _: Settings) -> LazyArray:
    """Its blocks run over the flattened weight, and its bytes may be labelled as any type."""
    suffixes = [f".quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4")]
    suffix = next(filter(parts.type_of, suffixes))
    text = parts.values(parts.take(suffix, ("u8",))).tobytes()
    state = parse_json_object(text, parts.path, f"the quant_state of '{parts.stem:.200}'")
    shape = tuple(_sizes(state.get("shape")))
    if not shape or list(shape) != state["shape"]:
        raise parts.error("its quant_state has no valid shape")

    def blocks(codes: LazyArray, bits: int, prefix: str, scales: LazyArray) -> Scaled:
        sizes = _sizes(state.get(f"{prefix}blocksize"))
        if len(sizes) != 1 or scales.shape != (-(-codes.shape[0] // sizes[0]),):
            raise parts.error(f"its {prefix}absmax does not fit its {prefix}blocksize")
        table = parts.take(f".{prefix}quant_map", FLOATS, (1 << bits,))
        return Scaled(codes, Grid(scales, (sizes[0],)), table=table)

    if "nested_offset" in state or parts.type_of(".absmax") == "u8":
        offset = state.get("nested_offset")
        if not isinstance(offset, int | float) or not abs(offset) < float(np.finfo("f4").max):
            raise parts.error("its quant_state has no valid nested_offset")
        nested = parts.take(".nested_absmax", FLOATS)
        absmax: LazyArray = blocks(parts.take(".absmax", ("u8",), (None,)), 8, "nested_", nested)
        absmax = Combined(absmax, np.add, offset)
    else:
        absmax = parts.take(".absmax", FLOATS)
    stored = parts.take("", (*WORDS, *FLOATS))
    codes = parts.unpacked(Reshaped(stored, (math.prod(stored.shape),)), 4, math.prod(shape))
    return Reshaped(blocks(replace(codes, order=_HIGH_NIBBLE_FIRST), 4, "", absmax), shape)


def _bitsandbytes_8bit(parts: Parts, _: Settings) -> LazyArray:
    codes = parts.take(".weight", ("i8",), (None, None))
    if parts.type_of(".weight_format") and parts.values(parts.take(".weight_format", WORDS)).any():
        raise parts.error("its weight_format is one of a GPU's tiled orders")
    scales = Combined(parts.take(".SCB", ("f32",), codes.shape[:1]), np.divide, _INT8_LIMIT)
    return Scaled(codes, parts.grid(scales, codes.shape), span=(-_INT8_LIMIT - 1, _INT8_LIMIT))


def _mxfp4(parts: Parts, _: Settings) -> LazyArray | None:
    """gpt-oss's experts, which transformers holds as (experts, inputs, outputs) once expanded."""
    if parts.type_of("_blocks") != "u8" or not parts.type_of("_scales"):
        return None
    blocks = parts.take("_blocks", ("u8",), (None, None, None, 16))
    experts, outputs, count, size = blocks.shape
    codes = Unpacked(Reshaped(blocks, (experts, outputs, count * size)), 4, 2 * count * size)
    return Transposed(
        Scaled(codes, parts.grid(parts.scales("_scales"), codes.shape, [[2 * size]]), table=E2M1)
    )


@dataclass(frozen=True)
class Layout:
    name: str
    methods: tuple[str | None, ...]  # values of quant_method; None if the tensors say it all
    marker: re.Pattern[str]  # one of a weight's tensors; its first group is the parts' stem
    weight: str  # what follows the stem in the name of the expanded weight
    expand: Callable[[Parts, Settings], LazyArray | None]
    # The settings that choose among variants, with the values that are covered, in lower case.
    variants: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    replaces_conv1d: bool = False  # it stores GPT-2's matrices as (outputs, inputs) too
    scales_activations: bool = False


_QWEIGHT = re.compile(r"(.+)\.qweight")
_COMPRESSED_FORMATS = (
    *(f"{kind}-quantized" for kind in ("int", "float", "naive", "pack", "mxfp8")),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision", "dense"),
)
LAYOUTS = (
    Layout(
        "GPTQ",
        ("gptq",),
        _QWEIGHT,
        ".weight",
        _gptq,
        {"checkpoint_format": ("gptq", "gptq_v2"), "format": ("gptq", "gptq_v2")}
        | dict.fromkeys(("is_marlin_format", "rotation", "adapter"), ()),
        replaces_conv1d=True,
    ),
    Layout(
        "AWQ",
        ("awq",),
        _QWEIGHT,
        ".weight",
        _awq,
        dict.fromkeys(("version", "format", "checkpoint_format"), ("gemm",))
        | {"bits": ("4",), "w_bit": ("4",)},
        replaces_conv1d=True,
    ),
    Layout(
        "FP8",
        ("fp8", "fbgemm_fp8", "modelopt", None),
        re.compile(r"(.+)_scale(?:_inv)?"),
        "",
        _float8,
        {"quant_algo": ("fp8", "fp8_per_channel_per_token")},
        scales_activations=True,
    ),
    Layout(
        "compressed-tensors",
        ("compressed-tensors",),
        re.compile(r"(.+)\.weight_scale"),
        ".weight",
        _compressed_tensors,
        {
            "format": _COMPRESSED_FORMATS,
            "transform_config": (),
            "sparsity_config.format": ("dense",),
        }
        | {"config_groups.*.format": _COMPRESSED_FORMATS},
        scales_activations=True,
    ),
    Layout(
        "bitsandbytes",
        ("bitsandbytes", None),
        re.compile(r"(.+)\.quant_state\.bitsandbytes__(?:nf4|fp4)"),
        "",
        _bitsandbytes_4bit,
        replaces_conv1d=True,
    ),
    Layout(
        "bitsandbytes",
        ("bitsandbytes", None),
        re.compile(r"(.+)\.SCB"),
        ".weight",
        _bitsandbytes_8bit,
        replaces_conv1d=True,
    ),
    Layout("MXFP4", ("mxfp4", None), re.compile(r"(.+)_blocks"), "", _mxfp4),
)
