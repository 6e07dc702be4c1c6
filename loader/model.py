"""A loaded model."""

from collections.abc import Callable, Iterator, KeysView, Mapping
from typing import Any, NoReturn, Self

from ..format.container import Container
from ..format.dtypes import Array
from ..format.validation import Checks
from .memory.prefetch import Prefetch
from .packed import PackedTensor
from .views import VariantTensors, Views

Reopen = tuple[Callable[..., "Model"], tuple[Any, ...]]  # a call that loads the model again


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
