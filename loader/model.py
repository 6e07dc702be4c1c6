"""A loaded model."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from ..format.container import Container, plain_view
from ..format.dtypes import Array, Family
from .packed import PackedTensor
from .prefetch import Prefetch

Reopen = tuple[Callable[..., "Model"], tuple[Any, ...]]  # a call that loads the model again


class Model(Mapping[str, Array | PackedTensor]):
    """The tensors of a file, by name, as views of one shared copy. Made by `load`.

    `dtype` is the file's main type, `layout` that of the packed tensors handed out, and
    `content_id` a hexadecimal digest that is the same for every layout of these weights.
    """

    def __init__(
        self,
        source: Container,
        variant: Container | None,
        prefetch: Prefetch | None,
        reopen: Reopen | None,
    ) -> None:
        self.dtype: str = source.header.dtype
        self.layout: str = (variant or source).header.layout
        self.content_id: str = source.header.content_id.hex()
        self._label = source.label
        self._tensors: _Tensors | None = _Tensors(source, variant)
        self._metadata: dict[str, Any] | None = None
        self._prefetch, self._reopen = prefetch, reopen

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
        self._tensors = self._prefetch = None

    @property
    def _container(self) -> Container:
        return (self._tensors or self._closed()).source

    def _closed(self) -> "_Tensors":
        raise ValueError(f"{self._label}: the model is closed; load it again")

    def __getitem__(self, name: str) -> Array | PackedTensor:
        return (self._tensors or self._closed()).view(name)

    def __contains__(self, name: object) -> bool:
        return name in self._container.index.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._container.index.tensors)

    def __len__(self) -> int:
        return len(self._container.index.tensors)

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
        count = f"{len(self)} tensors" if self._tensors else "closed"
        return f"<Model {self._label!r}: {count}, {self.dtype}, {self.layout}>"


class _Tensors:
    """Makes views. Records are held as lists, which Python indexes far faster than arrays."""

    def __init__(self, source: Container, variant: Container | None) -> None:
        self.source, self._variant = source, variant
        records = source.index.records
        self._numbers = source.index.tensors
        self._forms: list[int] = records["form"].tolist()
        self._offsets: list[int] = records["offset"].tolist()

    def view(self, name: str) -> Array | PackedTensor:
        number = self._numbers[name]
        holder = self.source
        form = holder.index.forms[self._forms[number]]
        if form.dtype.family is Family.PLAIN:
            return plain_view(form, holder.bytes, self._offsets[number])
        offset, *_, owner, _, _, multiplier, alpha, _ = holder.index.records[number].item()
        if self._variant:
            # By its owner's name, so that tied names share memory in any variant.
            moved = self._variant.index.tensors.get(holder.index.names[owner])
            if moved is not None:
                holder = self._variant
                form, offset = holder.index.form(moved), holder.index.offset(moved)
        return PackedTensor(form, holder.header.layout, holder.bytes, offset, multiplier, alpha)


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
