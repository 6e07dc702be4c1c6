"""Finding what each of an adapter's tensors belongs to, and making the merged model."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from ....format.errors import A_FEW, FormatError, counted, listed
from ....format.lazy import cached_property
from ....models.binding import other_part, stated_family
from ....models.config import CONFIG
from ....models.naming import base_name, plain_name
from ....models.roles import Role, Slot
from ....models.spec import ModelSpec
from ....models.translation import translate
from ...arrays.lazy import LazyArray
from ...running.zip_members import pieces
from ...source import Source
from ...tensors import Tensor, computed
from ..editing import json_asset, with_json_asset
from ..translating import follow
from .arrays import LowRankSum, Rescaled, ScaledSum, WithRows
from .reading import (
    Adapter,
    BiasUpdate,
    Change,
    Replacement,
    TrainedRows,
    Update,
    floats,
    read_adapter,
)
from .slots import adapters_naming, binding_in, by_expert, check_experts, recipes_like, slot_of
from .vocabulary import Vocabulary, take_tokenizer


def merge_adapter(source: Source, adapter: Adapter) -> Source:
    """Return the model that computes what the base does with the adapter attached."""
    config = json_asset(source, CONFIG)
    vocabulary = Vocabulary(source, config)
    merge = _Merge(source, adapter, vocabulary, str(config.get("model_type")))
    merge.run()

    tell, changed = source.notices.tell, merge.changed
    tell(f"merged {adapter.name} into {counted(len(changed), 'tensor')}")
    if any(source.tensors[name].dtype.is_quantized for name in changed & source.tensors.keys()):
        tell("quantised tensors that were merged are f32 now, unless --dtype is given")
    trained_on = adapter.settings.base
    if trained_on and source.hub_name and trained_on != source.hub_name:
        tell(f"the adapter was trained on {trained_on:.200}, not on {source.hub_name}")
    tensors, new_config, more = vocabulary.settle(merge.tensors, adapter)
    tell(*more)
    merged = _joined(source, adapter.source, tensors)
    if merge.beyond:
        merged = _without_other_parts(merged, adapter, merge.beyond, f"{source.path} lacks")
    if new_config != config:
        merged = with_json_asset(merged, CONFIG, new_config)
    return take_tokenizer(merged, adapter.source, vocabulary.size(source.tensors), vocabulary)


class _Merge:
    """A change finds its tensor by name or, in a known family, by its place in the model."""

    def __init__(
        self, source: Source, adapter: Adapter, vocabulary: Vocabulary, model_type: str
    ) -> None:
        self._source, self._adapter, self._vocabulary = source, adapter, vocabulary
        self._model_type = model_type
        self.tensors = source.tensors | vocabulary.absent_head()
        self.changed: set[str] = set()
        self.beyond: list[Change] = []  # of parts, such as an image encoder, that the base lacks

    def run(self) -> None:
        source, vocabulary = self._source, self._vocabulary
        ends = {Slot(Role.EMBEDDING): vocabulary.embedding, Slot(Role.HEAD): vocabulary.head}
        has_same_names = not source.naming or source.naming.kind == "hf"
        named: list[tuple[str, Change]] = []
        placed: list[tuple[Slot, Change]] = []
        strays = []
        for change in self._adapter.changes:
            name = self._named(change) if has_same_names else None
            slot = slot_of(change, self._spec) if source.naming and not name else None
            if slot and slot not in ends:
                placed += by_expert(change, slot, self._spec)
            elif (name := name or (ends[slot] if slot else self._named(change))) in self.tensors:
                named.append((str(name), change))
            elif source.naming and self._is_of_absent_part(change):
                self.beyond.append(change)
            else:
                strays.append(change.name)
        if strays:
            raise self._unmatched(strays)

        trained = {name: change for name, change in named if isinstance(change, TrainedRows)}
        for name, change in named:
            self._change(name, change)
            is_shared = vocabulary.is_tied and vocabulary.head not in trained
            if is_shared and trained.get(vocabulary.embedding) is change:
                self._change(vocabulary.head, change)
        if placed:
            self._change_by_place(placed)

    @cached_property
    def _spec(self) -> ModelSpec:
        return self._source.binding.spec

    def _named(self, change: Change) -> str | None:
        if change.expert is not None:
            return None
        if change.name in self.tensors:
            return change.name
        return self._plain_names.get(change.name) or self._short_names.get(self._short(change.name))

    @cached_property
    def _plain_names(self) -> dict[str, str]:
        return {plain_name(name): name for name in self.tensors}

    @cached_property
    def _short_names(self) -> dict[str, str]:
        found = defaultdict(list)
        for name in self.tensors:
            found[self._short(name)].append(name)
        return {short: names[0] for short, names in found.items() if len(names) == 1}

    def _short(self, name: str) -> str:
        """Either side may lack the head's wrapper, and transformers 5 drops a tower's inner one."""
        return base_name(name).removeprefix(f"{self._model_type}.").replace(".vision_model.", ".")

    def _is_of_absent_part(self, change: Change) -> bool:
        part = other_part(change.name, self._spec.family)
        return bool(part) and part not in self._parts

    @cached_property
    def _parts(self) -> set[str | None]:
        return {other_part(name, self._spec.family) for name in self.tensors}

    def _unmatched(self, names: Collection[str]) -> FormatError:
        remedy = (
            f"give the model that it was trained on ({self._adapter.settings.base or 'unnamed'})"
        )
        if all(name.endswith(".bias") for name in names) and self._adapter.settings.lora_bias:
            remedy = "lora_bias can be merged only into layers that have a bias; keep it apart"
        elif not self._source.naming and any(c.expert is not None for c in self._adapter.changes):
            remedy = "in a mixture of an unknown family, merge it with PEFT's merge_and_unload"
        return FormatError(
            f"{self._adapter.source.path}: nothing in {self._source.path} matches the adapter's "
            f"{listed(list(dict.fromkeys(names)), A_FEW)}; {remedy:.300}"
        )

    def _change(self, name: str, change: Change) -> None:
        adapter, old, naming = self._adapter, self.tensors[name], self._source.naming
        # PEFT goes by each layer's class, and saves the flag of whichever layer came last.
        inputs_first = adapter.settings.fan_in_fan_out
        if naming and (inputs_first or naming.transposed) and (slot := naming.locate(name)):
            inputs_first = naming.is_transposed(slot)
        new = _changed(adapter, old, change, inputs_first, name in self._vocabulary.per_token)
        module = change.name.rpartition(".")[0]
        if isinstance(change, Replacement) and not adapter.settings.saves_a_copy_of(module):
            # PEFT loads it into the base's own parameter, under whatever names that has.
            self.tensors |= {alias: new for alias in self._ties[old] if self.tensors[alias] == old}
        self.tensors[name] = new
        self.changed.add(name)

    @cached_property
    def _ties(self) -> dict[Tensor, list[str]]:
        ties = defaultdict(list)
        for name, tensor in self.tensors.items():
            ties[tensor].append(name)
        return ties

    def _change_by_place(self, changes: list[tuple[Slot, Change]]) -> None:
        """Translate to the adapter's terms, make the changes there, and translate back."""
        base, spec = self._source.binding, self._spec
        naming = adapters_naming(spec)
        recipes = translate(base, naming, [slot for slot, _ in changes])
        if strays := [change.name for slot, change in changes if naming.name(slot) not in recipes]:
            raise self._unmatched(strays)
        check_experts(self._adapter, spec, changes)
        view: dict[str, Tensor] = {}
        for slot, change in changes:
            name = naming.name(slot)
            old = view.get(name) or follow(recipes[name], self.tensors)
            view[name] = _changed(self._adapter, old, change, naming.is_transposed(slot), False)
        changed, merged = set(view), {}
        translated = binding_in(naming, spec, (recipe.slot for recipe in recipes.values()))
        for name, recipe in recipes_like(translated, base).items():
            if not changed.isdisjoint(origins := recipe.origins):
                view |= {n: follow(recipes[n], self.tensors) for n in origins if n not in view}
                merged[name] = follow(recipe, view)
        self.tensors |= merged
        self.changed |= merged.keys()


def text_adapter(source: Source) -> Source:
    """Return the part of an adapter that GGUF has a place for, that of the language model."""
    adapter, family = read_adapter(source, source.path), stated_family(source.assets)
    if CONFIG not in source.assets:
        raise FormatError(
            f"{source.path}: it is an adapter, so GGUF needs its base's {CONFIG}; add --config "
            f"with the folder or hf:// name of {adapter.settings.base or 'that model':.200}"
        )
    if not family or not (beyond := [c for c in adapter.changes if other_part(c.name, family)]):
        return source
    kept = {name: tensor for name, tensor in source.tensors.items() if not other_part(name, family)}
    why = "llama.cpp applies no adapter to; merge it with --adapter to keep that"
    return _without_other_parts(replace(source, tensors=kept), adapter, beyond, why)


def _without_other_parts(
    source: Source, adapter: Adapter, changes: list[Change], why: str
) -> Source:
    """Account for changes to parts besides the language model, which have nowhere to go.

    Training on text alone leaves an image encoder's B at zero, and then nothing is lost.
    """
    parts = listed(sorted({base_name(change.name).partition(".")[0] for change in changes}))
    lacks = []
    if any(not isinstance(c, Update) or any(p.any() for p in pieces(c.b)) for c in changes):
        lacks.append(f"{adapter.source.path} also changes the model's {parts}, which {why}")
    left_out = f"the adapter's changes to {parts}{'' if lacks else ', which are all zero'}"
    return replace(source, lacks=source.lacks + lacks, left_out=[*source.left_out, left_out])


def _changed(
    adapter: Adapter, old: Tensor, change: Change, inputs_first: bool, per_token: bool
) -> Tensor:
    """`inputs_first` says that a matrix is stored as (inputs, outputs)."""
    name, shape = change.name, old.model_shape
    if isinstance(change, Replacement):
        new, free = change.tensor, int(per_token)  # the vocabulary may have grown
        if len(new.shape) != len(shape) or new.model_shape[free:] != shape[free:]:
            raise adapter.misfit(name, new.model_shape, shape)
        if new.dtype == old.dtype:
            return new
        if not (_holds_weights(new) and _holds_weights(old)):
            raise FormatError(
                f"{adapter.source.path}: '{name}' is {new.dtype} in the adapter but {old.dtype} in "
                "the base; save the adapter from the model in floats"
            )
        return computed(floats(new), old.dtype)

    if not _holds_weights(old):
        raise FormatError(
            f"{adapter.source.path}: the base's '{name}' is {old.dtype}, quantised in a way that "
            "is not known; merge into the model's floating-point release"
        )
    array: LazyArray = floats(old)
    if isinstance(change, Update):
        transposed = change.is_transposed(shape, inputs_first)
        left, right = change.factors(transposed)
        ours: tuple[int, ...] = left.shape[0], right.shape[1]
        array = LowRankSum(array, left, right, change.scale)
        if change.magnitudes:
            array = Rescaled(array, change.magnitudes, outputs_are_columns=transposed)
    elif isinstance(change, BiasUpdate):
        ours, array = change.addend.shape, ScaledSum(array, change.addend, change.scale)
    else:
        assert isinstance(change, TrainedRows)
        height = shape[0] if shape else 0
        added = {token for token in change.tokens if token >= height}
        is_whole = not added or (per_token and max(added) + 1 == height + len(added))
        ours = height if is_whole else max(added) + 1, change.rows.shape[1]
        array = WithRows(array, change.rows, change.tokens)
    if ours != shape:
        raise adapter.misfit(name, ours, shape)
    return computed(array, old.dtype)


def _holds_weights(tensor: Tensor) -> bool:
    """Integers and float8 are another tool's codes, which mean nothing without their scales."""
    return tensor.dtype.is_quantized or (tensor.dtype.is_float and tensor.dtype.block_bytes > 1)


def _joined(base: Source, adapter: Source, tensors: dict[str, Tensor]) -> Source:
    def verify() -> None:
        base.verify()
        adapter.verify()

    base.notices.warn(*adapter.notices.warnings)
    beside = base.adapter_beside
    is_the_one_beside = beside and beside.samefile(adapter.files[0].path.parent)
    return replace(
        base,
        tensors=tensors,
        files=base.files + adapter.files,
        left_out=base.left_out + [f"the adapter's {what}" for what in adapter.left_out],
        adapter_beside=None if is_the_one_beside else base.adapter_beside,
        verify=verify,
    )
