"""What a tensor's name and its model's family say about how to quantise it."""

from ...format.dtypes import F32, DType
from ...format.lazy import cached_property
from ..marian import layout as marian
from ..source import Source

_MARIAN_OUTPUT_LAYERS = (
    "decoder_ff_logit_out_W",
    "decoder_ff_logit_out_Wt",
    "decoder_Wemb",
    "Wemb",
)
_MARIAN_TARGETS = ("marian", "bergamot")
DOES_NOT_FIT = "shape does not fit"


class Conventions:
    """Those of PyTorch, Hugging Face and GGUF."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def is_head(self, name: str) -> bool:
        """Whether this matrix gives the logits."""
        return name in self._source.roles.heads

    def type_for(self, name: str, dtype: DType) -> DType:
        """Return the type that stands in for the model's `dtype` in this tensor."""
        return F32 if dtype.is_plain and name in self._staying_f32 else dtype

    def reason_to_keep(self, name: str, shape: tuple[int, ...], dtype: DType) -> str | None:
        """Say why a tensor is not quantised by default, unless it is."""
        return self._source.roles.reason_to_keep(name)

    def is_transposed(self, name: str) -> bool:
        """Whether the model has this matrix as (inputs, outputs)."""
        return self._source.roles.is_transposed(name)

    @cached_property
    def _staying_f32(self) -> set[str]:
        """A router is kept too in a model that has such tensors, or that is otherwise narrower."""
        tensors, names = self._source.tensors, self._source.roles.staying_f32
        if names or any(t.dtype.is_float and t.dtype.block_bytes == 2 for t in tensors.values()):
            names = names | self._source.roles.routers
        return {name for name in names if tensors[name].dtype is F32}


class MarianConventions(Conventions):
    """Those of marian-conv. `target` names the output's format."""

    def __init__(self, source: Source, target: str) -> None:
        self._for_fork = target == "bergamot"
        self._for_marian = target in _MARIAN_TARGETS
        tensors = source.tensors
        output = next(filter(None, map(tensors.get, _MARIAN_OUTPUT_LAYERS)), None)
        self._output_names = {name for name, tensor in tensors.items() if tensor == output}

    def is_head(self, name: str) -> bool:
        return name in self._output_names

    def type_for(self, name: str, dtype: DType) -> DType:
        if self.is_head(name):
            return dtype
        # Neither an alpha nor a table that is only looked up is multiplied by activations.
        is_operand = not (marian.is_embedding(name) or name.endswith(marian.ALPHA_SUFFIX))
        return dtype if is_operand or not dtype.shifted else marian.INTGEMM8

    def reason_to_keep(self, name: str, shape: tuple[int, ...], dtype: DType) -> str | None:
        if len(shape) != 2:
            return "not a matrix"
        if name.endswith(marian.ALPHA_SUFFIX):
            # The fork's rule for embeddings catches theirs. 8 bits hold it as 127 / multiplier.
            caught = self._for_fork and marian.is_embedding(name) and dtype is marian.INTGEMM8
            return None if caught else "alpha"
        if not (marian.is_weight(name) or marian.is_embedding(name)):
            return "not one of Marian's weights"
        if not dtype.has_multiplier:
            return None
        if marian.is_embedding(name):
            return None if self._for_fork else "embedding"
        if marian.has_row_per_word(name):
            return "transposed output layer"  # Marian's integer product cannot transpose
        fits = not self._for_marian or marian.fits_tiles(dtype, shape[::-1])
        return None if fits else DOES_NOT_FIT

    def is_transposed(self, name: str) -> bool:
        return not marian.has_row_per_word(name)


def is_marian(source: Source) -> bool:
    return (
        source.format.startswith("Marian")
        or marian.CONFIG in source.assets
        or marian.has_marian_names(source.tensors)
    )


def conventions_of(source: Source, target: str) -> Conventions:
    if is_marian(source) or target in _MARIAN_TARGETS:
        return MarianConventions(source, target)
    return Conventions(source)
