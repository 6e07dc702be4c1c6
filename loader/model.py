"""A loaded model: a mapping from names to views of its file or its variant."""

from collections.abc import Callable, Iterator, KeysView, Mapping
from typing import Any, NamedTuple, NoReturn, Self

from ..format.container import Container, plain_view
from ..format.dtypes import Array
from ..format.validation import Checks
from .packed import PackedTensor
from .prefetch import Prefetch

Reopen = tuple[Callable[..., "Model"], tuple[Any, ...]]  # a call that loads the model again


class VariantTensors(NamedTuple):
    """The source's records `numbers` are served by the variant's records `matches`."""

    variant: Container
    numbers: Array
    matches: Array
    source_is_readable: bool = True  # not so where only the bytes that are needed were read


class Model(Mapping[str, Array | PackedTensor]):
    """The tensors of a file, by name, as views of one shared copy. Made by `load`.

    `dtype` is the file's main type, `layout` that of the packed tensors handed out, and
    `content_id` a hexadecimal digest that is the same for every layout of these weights.
    Taking a tensor that turns out to be damaged raises FormatError.
    """

    def __init__(
        self,
        source: Container,
        reordered: VariantTensors | None,
        prefetch: Prefetch | None,
        reopen: Reopen | None,
        checks: Checks | None = None,
    ) -> None:
        self.dtype: str = source.header.dtype
        self.layout: str = (reordered.variant if reordered else source).header.layout
        self._stated_id = source.header.content_id.hex()
        self._label = source.label
        self._path: str | None = reopen[1][0] if reopen else None  # absolute
        self._views: Views | None = Views(source, reordered)
        self._metadata: dict[str, Any] | None = None
        self._prefetch, self._reopen, self._checks = prefetch, reopen, checks

    @property
    def content_id(self) -> str:
        if checks := self._checks:
            checks.check_id()
        return self._stated_id

    @property
    def metadata(self) -> dict[str, Any]:
        if self._metadata is None:
            self._metadata = self._container.metadata()
        return self._metadata

    @property
    def assets(self) -> Mapping[str, bytes]:
        """Embedded files such as "config.json", each read when it is asked for."""
        return _Assets(self._container)

    def close(self) -> None:
        """Let go of the file. Tensors already handed out stay valid until they are dropped."""
        if self._prefetch:
            self._prefetch.stop()
        self._views = self._prefetch = self._checks = None

    @property
    def _container(self) -> Container:
        return (self._views or self._closed()).source

    def _closed(self) -> NoReturn:
        raise ValueError(f"{self._label}: the model is closed; load it again")

    def __getitem__(self, name: str) -> Array | PackedTensor:
        if (checks := self._checks) and not checks.is_done:
            checks.check_tensor(name)
        return (self._views or self._closed()).make(name)

    def __contains__(self, name: object) -> bool:
        return name in self._container.index.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._container.index.tensors)

    def __len__(self) -> int:
        return len(self._container.index.tensors)

    def keys(self) -> KeysView[str]:
        return self._container.index.tensors.keys()

    # Mapping would compare the arrays, which has no single answer.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Reopen:
        if not self._reopen:
            raise TypeError(
                "a model loaded from a buffer cannot be pickled; load it from a path, or give "
                "each worker the shared memory to load"
            )
        return self._reopen

    def __repr__(self) -> str:
        count = f"{len(self)} tensors" if self._views else "closed"
        return f"<Model {self._label!r}: {count}, {self.dtype}, {self.layout}>"


class _Assets(Mapping[str, bytes]):
    def __init__(self, container: Container) -> None:
        self._container = container

    def __getitem__(self, name: str) -> bytes:
        return self._container.attachment(self._container.index.assets[name])

    def __contains__(self, name: object) -> bool:
        return name in self._container.index.assets

    def __iter__(self) -> Iterator[str]:
        return iter(self._container.index.assets)

    def __len__(self) -> int:
        return len(self._container.index.assets)

    def __repr__(self) -> str:
        return f"<assets {list(self)}>"


class Views:
    """Makes each tensor's view. It keeps lists, which Python indexes far faster than arrays."""

    def __init__(self, source: Container, reordered: VariantTensors | None) -> None:
        self.source = source
        records = source.index.records
        specs, offsets = records["spec"], records["offset"]
        self._kinds = [
            (spec, spec.dtype.is_plain, source.header.layout, source.bytes)
            for spec in source.index.specs
        ]
        self._source_is_readable = bool(reordered and reordered.source_is_readable)
        if reordered:
            specs, offsets = specs.copy(), offsets.copy()
            specs[reordered.numbers] += len(self._kinds)
            offsets[reordered.numbers] = reordered.variant.index.records["offset"][
                reordered.matches
            ]
            offsets = offsets[records["owner"]]  # tied names share memory in any variant
            layout = reordered.variant.header.layout
            self._kinds += [
                (spec.for_kernels(layout), False, layout, reordered.variant.bytes)
                for spec in source.index.specs
            ]
        self._numbers = source.index.tensors
        self._kind_numbers: list[int] = specs.tolist()
        self._offsets: list[int] = offsets.tolist()

    def make(self, name: str) -> Array | PackedTensor:
        number = self._numbers[name]
        kind, offset = self._kind_numbers[number], self._offsets[number]
        spec, is_plain, layout, buffer = self._kinds[kind]
        if is_plain:
            return plain_view(spec, buffer, offset)
        if spec.has_kernel_form and self._source_is_readable:
            blocks = self.source.bytes[self.source.index.offset(number) :]
            return PackedTensor(spec, layout, buffer, offset, blocks=blocks)
        if not spec.dtype.has_multiplier:
            return PackedTensor(spec, layout, buffer, offset)
        entry = self.source.index.entry(number)
        multipliers = entry.multiplier, entry.activation_multiplier
        return PackedTensor(spec, layout, buffer, offset, *multipliers)
