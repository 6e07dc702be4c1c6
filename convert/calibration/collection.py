"""Collecting: the statistics of a stage's inputs, gathered while the calibration text runs."""

import math
import tempfile
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...format.dtypes import BF16, F32, Array
from ...format.errors import some_tensors
from ...format.experts import number_in_name, role_name
from ...format.parallel import run_jobs
from ...models.roles import Role
from ...native import system
from ..source import Source
from ..tensors import for_kernels
from .hessians import Hessian, InputStatistics, has_enough_tokens, sections_of, token_weights
from .layerwise import Layerwise, Product, Stream, Windows

_READ_INNER_ACTIVATIONS = {Role.DOWN, Role.EXPERT_DOWN, Role.SHARED_DOWN}
_TURN_BYTES = 128 << 20  # of the Hessians of the experts that are worked on together
_FEEDBACK, _BORROWED, _DIAGONAL, _PLAIN = range(1, 5)  # methods of rounding, the best first


class Input(NamedTuple):
    """The matrices that share an input: whole tensors, or one expert's part of each."""

    names: tuple[str, ...]
    expert: int | None
    statistics: InputStatistics


def matrix_shape(source: Source, name: str) -> tuple[int, ...]:
    """Return (…, outputs, inputs), however the tensor is stored."""
    tensor = source.tensors[name]
    transpose = not tensor.transposed and source.roles.is_transposed(name)
    return for_kernels(tensor, transpose=transpose).shape


def _is_inner(model: Layerwise, name: str) -> bool:
    slot = model.source.roles.slots.get(name)
    width = matrix_shape(model.source, name)[-1]
    return slot.role in _READ_INNER_ACTIVATIONS if slot else width != model.width


def hessian_for(
    model: Layerwise, name: str, threads: int, effects: Sequence[Array] = ()
) -> Hessian:
    """Return an empty one for a matrix's input. `effects` are as `token_weights` takes them."""
    width = matrix_shape(model.source, name)[-1]
    weights = token_weights(effects) if effects else None
    return Hessian(width, model.algebra, threads, is_inner=_is_inner(model, name), weights=weights)


def hessian_bytes(model: Layerwise, name: str) -> int:
    sections = sections_of(matrix_shape(model.source, name)[-1], is_inner=_is_inner(model, name))
    return sum(len(section) ** 2 for section in sections) * F32.block_bytes


def collect(
    model: Layerwise,
    stage: int,
    stream: Stream,
    wanted: Collection[str],
    folder: Path,
    most_experts: int | None = None,
    effects: Mapping[str, Array] | None = None,
) -> Iterator[list[Input]]:
    """Take the stream through a stage, and yield the wanted matrices' inputs in turns.

    A turn is one input, or those of a few experts, and is emptied when the next is asked for.
    Matrices that nothing was seen to multiply come last, without statistics. A dense matrix's
    `effects` say how much each token matters to it; without them, it counts by its length.
    """
    with ExitStack() as stack:
        collector = _Collector(model, stream.windows, wanted, folder, stack, effects or {})
        model.run_stage(stage, model.quick_tensors, stream, collector.add if wanted else None)
        model.release()
        for turn in collector.turns(most_experts):
            yield turn
            turn.clear()


class _Experts:
    """One input of all of a layer's experts.

    Their Hessians together can take many gigabytes, so their rows wait in a file instead.
    """

    def __init__(self, model: Layerwise, name: str, fd: int) -> None:
        self._fd, self._end, self._width = fd, 0, matrix_shape(model.source, name)[-1]
        self._hessian = partial(hessian_for, model, name)
        self._parts: dict[int, list[tuple[int, Array]]] = defaultdict(list)  # offset, sinks
        # Inner activations mean something else in each expert, so only other inputs are shared.
        self.shared = (
            None if _is_inner(model, name) else self._hessian(model.pipeline.local_threads)
        )

    def add(self, products: list[Product], sinks: Array) -> None:
        """Take one step's products."""
        is_new = np.ones(len(sinks), bool)  # a token goes to several experts, and is shared once
        for _, expert, rows, tokens in products:
            own = np.zeros(len(rows), bool) if tokens is None else sinks[tokens]
            self._parts[expert or 0].append((self._end, own))
            stored = rows.astype(BF16.array_dtype).view(np.uint8)
            system.write_at(self._fd, stored, self._end)
            self._end += stored.size
            if self.shared and len(new := rows if tokens is None else rows[is_new[tokens]]):
                self.shared.add(new, np.zeros(len(new), bool))
                is_new[[] if tokens is None else tokens] = False

    def statistics(self, expert: int, threads: int) -> InputStatistics:
        hessian = self._hessian(threads)
        if parts := self._parts.get(expert):
            rows = [np.empty((len(sinks), self._width), BF16.array_dtype) for _, sinks in parts]
            for own, (offset, _) in zip(rows, parts, strict=True):
                system.read_at(self._fd, own.view(np.uint8), offset)
            are_sinks = np.concatenate([sinks for _, sinks in parts])
            hessian.add(np.concatenate(rows).astype(np.float32), are_sinks)
        return hessian.statistics(self.shared)


class _Collector:
    def __init__(
        self,
        model: Layerwise,
        windows: Windows,
        wanted: Collection[str],
        folder: Path,
        stack: ExitStack,
        effects: Mapping[str, Array],
    ) -> None:
        self._model, self._folder, self._stack, self._effects = model, folder, stack, effects
        self._windows, self._steps = windows, model.steps(windows)
        self._shapes = {name: matrix_shape(model.source, name) for name in wanted}
        self._threads = model.pipeline.local_threads
        # By role, which is a name less any expert's number: the name that holds each matrix.
        self._holders: dict[str, dict[int | None, str]] = defaultdict(dict)
        for name, shape in self._shapes.items():
            experts = range(math.prod(shape[:-2])) if shape[2:] else [number_in_name(name)]
            self._holders[role_name(name)] |= dict.fromkeys(experts, name)
        self._dense: dict[tuple[str, ...], Hessian] = {}
        self._mixed: dict[tuple[str, ...], _Experts] = {}

    def add(self, products: list[Product], sinks: Array) -> None:
        routed = defaultdict(list)
        # A window at a time, so that the tokens' weights don't depend on which share a step.
        ends = np.cumsum([len(self._windows[n]) for n in next(self._steps).windows])[:-1]
        for product in products:
            _, expert, rows, _ = product
            roles = self._roles(product)
            if roles and expert is not None:
                routed[roles].append(product)
            elif roles:
                if roles not in self._dense:
                    name = self._holders[roles[0]][None]
                    effects = [self._effects[n] for n in product.names if n in self._effects]
                    self._dense[roles] = hessian_for(self._model, name, self._threads, effects)
                own = sinks if len(sinks) == len(rows) else np.zeros(len(rows), bool)
                with self._finite(roles):
                    for part in zip(np.split(rows, ends), np.split(own, ends), strict=True):
                        self._dense[roles].add(*part)
        for roles, parts in routed.items():
            if roles not in self._mixed:
                file = self._stack.enter_context(tempfile.TemporaryFile(dir=self._folder))  # noqa: SIM115
                self._mixed[roles] = _Experts(self._model, self._any_name(roles), file.fileno())
            with self._finite(roles):
                self._mixed[roles].add(parts, sinks)

    def turns(self, most_experts: int | None) -> Iterator[list[Input]]:
        """A matrix that multiplies several inputs goes by the first."""
        left = dict(self._holders)
        while self._dense:
            roles = next(iter(self._dense))
            names = tuple(left.pop(role)[None] for role in roles if role in left)
            yield [Input(names, None, self._dense.pop(roles).statistics())]
        for roles, experts in self._mixed.items():
            holders = [left.pop(role) for role in roles if role in left]
            numbers = sorted({number or 0 for holder in holders for number in holder})
            numbers = numbers[:: math.ceil(len(numbers) / most_experts) if most_experts else 1]
            if experts.shared:
                experts.shared.matrices()  # now, and not by several threads at once
            count = max(1, _TURN_BYTES // hessian_bytes(self._model, self._any_name(roles)))
            for start in range(0, len(numbers), count):
                with self._finite(roles):
                    turn = self._turn(experts, holders, numbers[start : start + count])
                yield turn
        for holder in left.values():
            places = list(holder.items())[:most_experts]
            yield [Input((name,), expert, InputStatistics()) for expert, name in places]

    def _turn(
        self, experts: _Experts, holders: list[dict[int | None, str]], numbers: list[int]
    ) -> list[Input]:
        def work(expert: int) -> Input:
            names = tuple(holder[expert] for holder in holders if expert in holder)
            return Input(names, expert, experts.statistics(expert, self._threads // len(numbers)))

        turn: list[Input] = []
        run_jobs(work, numbers, turn.append, workers=min(self._threads, len(numbers)))
        return turn

    def _roles(self, product: Product) -> tuple[str, ...]:
        """Leave out what is not wanted, and tensors whose shape does not fit the product."""
        return tuple(
            role_name(name)
            for name in product.names
            if (shape := self._shapes.get(name))
            and shape[-1] == product.inputs.shape[1]
            and len(shape) <= 3
            and product.expert in self._holders[role_name(name)]
        )

    def _any_name(self, roles: tuple[str, ...]) -> str:
        return next(iter(self._holders[roles[0]].values()))

    @contextmanager
    def _finite(self, roles: tuple[str, ...]) -> Iterator[None]:
        try:
            yield
        except FloatingPointError:
            name = self._model.source.given_name(self._any_name(roles))
            raise self._model.not_finite(f"'{name}'") from None


class Scarcity:
    """Which inputs saw too few tokens. It is one array, so that a work folder can keep it."""

    def __init__(self, model: Layerwise) -> None:
        self._model = model
        names = [name for names in model.matrices for name in names]
        self._rows = {name: row for row, name in enumerate(names)}
        stacks = (model.source.tensors[name].shape[:-2] for name in names)
        # For each matrix of each tensor: one of the methods, or 0 if its input was not collected.
        self.methods = np.zeros((len(names), max(map(math.prod, stacks))), np.uint8)

    def count(self, turn: list[Input]) -> None:
        for names, expert, found in turn:
            if found.importance is None:
                method = _PLAIN if found.tokens is not None else 0
            elif found.moments is None:
                method = _DIAGONAL
            else:
                is_enough = has_enough_tokens(found.tokens or 0, len(found.importance))
                method = _FEEDBACK if is_enough else _BORROWED
            for name in names:
                place = (expert or 0) if number_in_name(name) is None else 0
                self.methods[self._rows[name], place] = method

    def notices(self) -> list[str]:
        source = self._model.source
        experts: dict[tuple[int, int], int] = defaultdict(int)  # by stage: the worst method
        short = []
        for stage, names in enumerate(self._model.matrices):
            for name in names:
                methods, number = self.methods[self._rows[name]].tolist(), number_in_name(name)
                if number is not None or source.tensors[name].shape[2:]:
                    for expert, method in enumerate(methods, number or 0):
                        experts[stage, expert] = max(experts[stage, expert], method)
                elif methods[0] > _FEEDBACK:
                    short.append(source.given_name(name))
        found, worst = [], Counter(filter(None, experts.values()))
        if scarce := worst.total() - worst[_FEEDBACK]:
            found.append(
                f"{scarce:,} of {worst.total():,} experts saw few tokens, and rely on their "
                "layer's statistics; "
                f"for their inner activations, {worst[_DIAGONAL]:,} fell back to the "
                f"diagonal, and {worst[_PLAIN]:,} to plain rounding"
            )
        elif worst:
            found.append("every expert saw enough tokens for error feedback; 0 fell back")
        if short:
            found.append(
                f"the text is too short for error feedback in {some_tensors(short)}, so only the "
                "diagonal of the statistics was used; a longer one gives a closer model"
            )
        return found
