"""Reading the index. Every record is checked, all at once, before any is used."""

import functools
import struct
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128_digest

from .dtypes import U8, Array, dtype_named
from .errors import FETCH_AGAIN, UPGRADE, FormatError
from .header import DIGEST_BYTES, HEADER_BYTES, Header, decode_label
from .specs import ALIGNMENT, MAX_RANK, PAGE, TensorSpec, Tiling

MAX_RECORDS = 1 << 21
MAX_INDEX_BYTES = 1 << 28
MAX_NAME_BYTES = 4096
MAX_METADATA_BYTES = 1 << 27
PROVENANCE_ASSET = "llama-convert/provenance.json"  # not one of the model's own files
UNSET = 0xFFFFFFFF

RECORD = np.dtype(
    [
        ("offset", "<u8"),
        ("size", "<u8"),
        ("name_offset", "<u4"),
        ("spec", "<u4"),
        ("first_piece", "<u4"),
        ("owner", "<u4"),  # the record that these bytes were stored for: itself unless tied
        ("expert_layer", "<u4"),
        ("expert_number", "<u4"),
        ("multiplier", "<f4"),
        ("activation_multiplier", "<f4"),
        ("reserved", "<u8", 2),
    ]
)
# dtype, rank, flags, tile rows, tile run, reserved, axes
SPEC = struct.Struct(f"<24s4B4x{MAX_RANK}Q")
_TRANSPOSED, _STACKED = 1, 2


class Expert(NamedTuple):
    layer: int
    number: int | None  # None for a stack, which holds every expert of the layer


class Entry(NamedTuple):
    """What the index says about a tensor, apart from its offset."""

    name: str
    spec: TensorSpec
    multiplier: float = 0.0  # intgemm types: integer = real value * multiplier
    activation_multiplier: float = 0.0  # Alpha types
    tied_to: str | None = None  # an earlier tensor whose bytes this one shares
    expert: Expert | None = None


def section_ends(header: Header) -> tuple[int, int, int, int]:
    """Return where the records, specs, checksums and names end, counted from the index's start."""
    records = header.record_count * RECORD.itemsize
    specs = records + header.spec_count * SPEC.size
    checksums = specs + header.piece_count * DIGEST_BYTES
    return records, specs, checksums, checksums + header.names_size


def encode_spec(spec: TensorSpec) -> bytes:
    flags = _TRANSPOSED * spec.transposed | _STACKED * spec.stacked
    axes = spec.shape + (0,) * (MAX_RANK - len(spec.shape))
    return SPEC.pack(spec.dtype.name.encode("ascii"), len(spec.shape), flags, *spec.tiling, *axes)


@functools.lru_cache(maxsize=1024)  # a model and its variant, opened together, share most specs
def decode_spec(encoded: bytes, layout: str) -> TensorSpec | str:
    """Decode a type, shape and tiling, or return text that says what is wrong."""
    label, rank, flags, tile_rows, tile_run, *axes = SPEC.unpack(encoded)
    name = decode_label(label)
    dtype = dtype_named(name)
    if not dtype:
        return f"unknown dtype '{name}'; {UPGRADE}" if name else "its dtype is not a label"
    if flags & ~(_TRANSPOSED | _STACKED):
        return f"unknown tensor flags {flags:#x}; {UPGRADE}"
    if rank > MAX_RANK or any(axes[rank:]):
        return f"rank {rank} is over the limit of {MAX_RANK} or disagrees with the shape"
    tiling = Tiling(tile_rows, tile_run)
    spec = TensorSpec(
        dtype, tuple(axes[:rank]), tiling, bool(flags & _TRANSPOSED), bool(flags & _STACKED)
    )
    if spec.in_layout(layout) is not spec:
        return f"tiling {tuple(tiling)} is not that of {dtype} in the {layout} layout"
    return spec.defect() or spec


class Index:
    """Records are numbered: the tensors, then the assets, then the metadata."""

    def __init__(self, header: Header, file: Array, label: str) -> None:
        self._header, self._label = header, label
        records_end, specs_end, checksums_end, _ = self._check_extent()
        # A copy, so that what was checked cannot change under a shared or writable buffer.
        index = file[HEADER_BYTES : HEADER_BYTES + header.index_size].tobytes()
        if xxh3_128_digest(index) != header.index_checksum:
            raise self._damaged("the index does not match its checksum")
        self.records = np.frombuffer(index, RECORD, header.record_count)
        self.checksums = memoryview(index)[specs_end:checksums_end]
        self.names = self._decode_names(index[checksums_end:])
        self.tensors = self._number_names(0, header.tensor_count)
        self.assets = self._number_names(header.tensor_count, header.record_count - 1)
        self.provenance = self.assets.pop(PROVENANCE_ASSET, None)
        self._spec_numbers = self.records["spec"].astype(np.intp)
        self.specs = self._decode_specs(index[records_end:specs_end])
        self._check_placement()
        self._check_multipliers()
        self._check_experts()
        self._check_attachments()

    def spec(self, number: int) -> TensorSpec:
        return self.specs[int(self._spec_numbers[number])]

    def offset(self, number: int) -> int:
        return int(self.records["offset"][number])

    def checksum(self, number: int, piece: int) -> bytes:
        start = (int(self.records["first_piece"][number]) + piece) * DIGEST_BYTES
        return bytes(self.checksums[start : start + DIGEST_BYTES])

    def entry(self, number: int) -> Entry:
        *_, spec, _, owner, layer, expert, multiplier, alpha, _ = self.records[number].item()
        return Entry(
            self.names[number],
            self.specs[spec],
            multiplier,
            alpha,
            None if owner == number else self.names[owner],
            None if layer == UNSET else Expert(layer, None if expert == UNSET else expert),
        )

    def describe(self, number: int) -> str:
        """Name a record in a message."""
        if number == self._header.record_count - 1:
            return "the metadata"
        noun = "tensor" if number < self._header.tensor_count else "asset"
        return f"{noun} '{self.names[number]}'"

    def _damaged(self, problem: str) -> FormatError:
        remedy = "" if problem.endswith(UPGRADE) else f"; {FETCH_AGAIN}"
        return FormatError(f"{self._label}: {problem}{remedy}")

    def _refuse(self, bad: Array, problem: str, numbers: Array | None = None) -> None:
        """Raise for the first nonzero flag; `numbers` says which record each flag is about."""
        if np.count_nonzero(bad):
            first = int(bad.nonzero()[0][0])
            number = first if numbers is None else int(numbers[first])
            raise self._damaged(f"{self.describe(number)}: {problem}")

    def _check_extent(self) -> tuple[int, int, int, int]:
        header = self._header
        if header.record_count > MAX_RECORDS or header.index_size > MAX_INDEX_BYTES:
            raise self._damaged(
                f"the index ({header.record_count} records, {header.index_size} bytes) is over "
                f"the limit of {MAX_RECORDS} records or {MAX_INDEX_BYTES} bytes"
            )
        ends = section_ends(header)
        if (
            (header.index_offset, header.index_size) != (HEADER_BYTES, ends[-1])
            or HEADER_BYTES + header.index_size > header.file_size
            or header.spec_count > header.record_count
        ):
            raise self._damaged("the index's place or size disagrees with the header's counts")
        return ends

    def _decode_names(self, table: bytes) -> list[str]:
        is_end = np.frombuffer(table, np.uint8) == 0
        if np.count_nonzero(is_end) != len(self.records) or not table.endswith(b"\0"):
            raise self._damaged("the name table does not hold one name for each record")
        ends = is_end.nonzero()[0]
        starts = self.records["name_offset"].astype(np.intp)  # once, and not for each comparison
        if starts[0] or np.count_nonzero(starts[1:] != ends[:-1] + 1):
            raise self._damaged("a name offset does not point at its name")
        if np.count_nonzero(ends - starts > MAX_NAME_BYTES):
            raise self._damaged(f"a name is over the limit of {MAX_NAME_BYTES} bytes")
        try:
            return table[:-1].decode().split("\0")
        except UnicodeDecodeError:
            raise self._damaged("a name is not valid UTF-8") from None

    def _number_names(self, start: int, stop: int) -> dict[str, int]:
        numbers = dict(zip(self.names[start:stop], range(start, stop), strict=True))
        if len(numbers) < stop - start:
            first = next(n for n in range(start, stop) if numbers[self.names[n]] != n)
            raise self._damaged(f"{self.describe(first)}: duplicate name")
        return numbers

    def _decode_specs(self, table: bytes) -> list[TensorSpec]:
        self._refuse(self._spec_numbers >= self._header.spec_count, "its form is out of range")
        specs = []
        for number, start in enumerate(range(0, len(table), SPEC.size)):
            spec = decode_spec(table[start : start + SPEC.size], self._header.layout)
            if isinstance(spec, str):
                self._refuse(self._spec_numbers == number, spec)
                raise self._damaged(f"an unused form: {spec}")
            specs.append(spec)
        return specs

    def _per_record(self, values: list[int] | list[bool], dtype: type[np.generic]) -> Array:
        """Expand a value for each spec into a value for each record."""
        return np.array(values, dtype)[self._spec_numbers]

    def _check_placement(self) -> None:
        header, records = self._header, self.records
        offsets, sizes = records["offset"], records["size"]
        expected_sizes = self._per_record([spec.size for spec in self.specs], np.uint64)
        self._refuse(sizes != expected_sizes, "its size disagrees with its dtype and shape")
        ends = offsets + sizes  # this wraps only where the offset alone is out of bounds
        self._refuse(np.maximum(offsets, ends) > header.file_size, "it lies past the file's end")
        self._refuse(offsets & ALIGNMENT - 1, f"its offset is not {ALIGNMENT}-byte aligned")

        self.owners = self._check_ties()
        if offsets[0] < HEADER_BYTES + header.index_size:
            raise self._damaged(f"{self.describe(0)}: it overlaps the index")
        own = self.owners if len(self.owners) < len(records) else slice(None)  # which is quicker
        later = self.owners[1:]
        self._refuse(offsets[own][1:] < ends[own][:-1], "it overlaps the tensor before it", later)

        pieces = self._per_record([spec.piece_count for spec in self.specs], np.uint64)
        piece_ends = pieces[own].cumsum()
        firsts = records["first_piece"][own]
        self._refuse(firsts[1:] != piece_ends[:-1], "its checksums are misplaced", later)
        if firsts[0] or piece_ends[-1] != header.piece_count:
            raise self._damaged("the number of checksums disagrees with the tensors")

    def _check_ties(self) -> Array:
        """Return the numbers of the records that own their bytes."""
        records = self.records
        numbers = np.arange(len(records))
        is_tied = records["owner"] != numbers
        tied = is_tied.nonzero()[0]
        if not len(tied):
            return numbers
        owners = records["owner"][tied]
        misplaced = (owners > tied) | (tied >= self._header.tensor_count)
        self._refuse(misplaced, "it is tied to no earlier tensor", tied)
        shared = ["offset", "spec", "first_piece", "owner", "multiplier", "activation_multiplier"]
        differs = records[shared][tied] != records[shared][owners]
        self._refuse(differs, "it differs from the tensor that it is tied to", tied)
        is_expert = records["expert_layer"] != UNSET
        self._refuse(is_expert[tied] | is_expert[owners], "an expert cannot be tied", tied)
        return np.flatnonzero(~is_tied)

    def _check_multipliers(self) -> None:
        dtypes = [spec.dtype for spec in self.specs]
        for field, needed in (
            ("multiplier", [dtype.has_multiplier for dtype in dtypes]),
            ("activation_multiplier", [dtype.has_alpha for dtype in dtypes]),
        ):
            values = self.records[field]
            bad = values.view(np.uint32)  # not even -0.0, since the content id takes the bits
            if any(needed):
                usable = (values > 0) & np.isfinite(values)
                bad = np.where(self._per_record(needed, np.bool_), ~usable, bad)
            self._refuse(bad, f"its {field.replace('_', ' ')} does not suit its dtype")

    def _check_experts(self) -> None:
        is_expert = self.records["expert_layer"] != UNSET
        numbered = self.records["expert_number"] != UNSET
        stacks = [spec.stacked for spec in self.specs]
        if not (any(stacks) or np.count_nonzero(is_expert | numbered)):
            return
        stacked = self._per_record(stacks, np.bool_)
        consistent = np.where(is_expert, stacked != numbered, ~(stacked | numbered))
        consistent[self._header.tensor_count :] &= ~is_expert[self._header.tensor_count :]
        self._refuse(~consistent, "its expert fields contradict each other")
        misaligned = is_expert & (self.records["offset"] % PAGE != 0)
        self._refuse(misaligned, f"an expert's offset is not {PAGE}-byte aligned")

    def _check_attachments(self) -> None:
        first = self._header.tensor_count
        for number, spec_number in enumerate(self._spec_numbers[first:].tolist(), first):
            spec = self.specs[spec_number]
            if spec.dtype is not U8 or len(spec.shape) != 1:
                raise self._damaged(f"{self.describe(number)}: it is not a run of bytes")
        if self.spec(-1).size > MAX_METADATA_BYTES:
            raise self._damaged(f"the metadata is over the limit of {MAX_METADATA_BYTES} bytes")
