"""The engine that runs a model in transformers, on any torch device, a layer at a time.

The model is built without weights. Each call is lent those that it needs, in float32.
"""

import math
from collections import defaultdict
from collections.abc import (
    Callable,
    Container,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    Sequence,
)
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch.func import functional_call
from torch.overrides import TorchFunctionMode

from ...format.dtypes import F32, Array
from ...format.experts import number_in_name, role_name
from ...format.lazy import cached_property
from ...loader.packed import Floats
from ...loader.torch import settings
from ...loader.torch.stacking import roles_by_parameter
from ...loader.torch.weights import translated
from ...models.binding import Binding
from ...models.differences import config_for_gguf
from ...models.moves import Add, Interleave, Reshape, Transpose
from ...models.naming import hugging_face_naming, plain_name
from ...models.roles import Role, Slot
from ...models.translation import Part, Recipe, translate
from ...models.values import UnsupportedModelError
from ...native import system
from ..running.pipeline import Pipeline
from ..source import Source
from .collection import matrix_shape
from .hessians import Algebra
from .layerwise import (
    USE_IMATRIX,
    Layer,
    Layerwise,
    Product,
    Step,
    Stream,
    Tensors,
    Windows,
    check_fits,
    matrices_of,
    tables_of,
)

Weights = dict[str, torch.Tensor]  # by a module's names for its parameters
# How a parameter is made: each inner list is joined along the outputs, and several are stacked.
Making = list[list[Recipe]]
_USUAL_CONTEXT = 2048  # for a model that states none


def checked_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.ones(1, device=device).add(1).item()
    except Exception as error:  # torch has a different class for each kind of device
        found = (
            torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
        )
        count = torch.accelerator.device_count() if found else 0
        known = ["cpu", *(f"{found.type}:{number}" for number in range(count) if found)]
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"torch cannot use the device {name!r} ({reason:.200}); "
            f"give --device {' or '.join(known)}"
        ) from None
    return device


class _OnDevice(Algebra):
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def add_products(self, total: Any, parts: list[Array], threads: int) -> Any:
        rows = torch.cat([torch.from_numpy(part).to(self._device) for part in parts])
        return rows.T @ rows if total is None else total.addmm_(rows.T, rows)

    def matrix(self, total: Any, threads: int) -> Floats:
        return np.asarray(total.cpu().numpy())

    def take_root(self, matrix: Array, threads: int) -> None:
        """R is the Cholesky factor of H with its rows and columns reversed, reversed and turned."""
        lower = torch.from_numpy(matrix).to(self._device).tril()
        root = torch.linalg.cholesky((lower + lower.tril(-1).T).flip(0, 1))
        matrix[...] = root.flip(0, 1).T.cpu().numpy()


class _AsFile(dict[str, Any]):
    """What the loader's functions read of a file."""

    def __init__(self, source: Source) -> None:
        super().__init__(source.tensors)
        self.assets, self.metadata, self._label = source.assets, source.metadata, str(source.path)


class _Call(NamedTuple):
    """What the model gives a layer besides the hidden rows, such as a mask and RoPE's angles."""

    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


class _StopError(Exception):
    """Ends a forward pass early, with what was wanted from it."""


def _stop(_: object, inputs: tuple[torch.Tensor, ...]) -> NoReturn:
    raise _StopError(inputs[0])


def _is_not_table(module: torch.nn.Module) -> bool:
    return not isinstance(module, torch.nn.Embedding)


class OnTorch(Layerwise):
    def __init__(self, source: Source, pipeline: Pipeline, device: str) -> None:
        super().__init__(source, pipeline)
        self.device = checked_device(device)
        self.algebra = _OnDevice(self.device)
        try:
            binding = source.binding
        except UnsupportedModelError:
            binding = None
        stored = self._build(binding)
        self._making = self._match(stored)
        self._paths = {module: path for path, module in self.model.named_modules()}
        self._layers, self._in_tuples = self._find_layers(), False
        table = self.model.get_input_embeddings()
        self.vocabulary, self.width = len(table.weight), self._try_without_layers()
        config = self.model.config.get_text_config()
        context = getattr(config, "max_position_embeddings", None) or _USUAL_CONTEXT
        self.longest_window = min(
            context, getattr(config, "original_max_position_embeddings", context) or context
        )
        self.embedding = self._origins(table)[0]
        if binding:
            self.tables, self.matrices = tables_of(binding), matrices_of(binding)
            return
        tables = (m for m in self._paths if isinstance(m, torch.nn.Embedding) and self._runs(m))
        self.tables = [name for module in tables for name in self._origins(module)]
        self.matrices = [
            [name for name in self._origins(module) if not source.roles.reason_to_keep(name)]
            for module in (*self._layers, self.model.get_output_embeddings())
        ]

    def _build(self, binding: Binding | None) -> dict[str, Recipe]:
        """Make the model, and return how to make each tensor of a checkpoint of it."""
        file: Any = _AsFile(self.source)
        if binding:
            if not binding.spec.family.causal:
                raise self.not_a_decoder(binding.spec.family)
            described = config_for_gguf(binding.spec, self.source.metadata, self.label)
            stored = translate(binding, hugging_face_naming(binding.spec.family, stacked=True))
        else:
            described = settings.describe(file).config
            stored = {
                plain_name(name): Recipe(Slot(Role.HEAD), shape, ((Part(name),),))
                for name, shape in self.source.shapes.items()
            }
        with settings.quietly():
            config = settings.build_config(file, described)
            self.model = model = settings.build_skeleton(file, config, None)
            if config.is_encoder_decoder or not model.can_generate():
                raise self.not_a_decoder(config.model_type)
            # Only these multiply in ways that show, and apply every model's caps and sinks.
            model.set_attn_implementation("eager")
            model.set_experts_implementation("eager")
            # Buffers that no checkpoint has, such as RoPE's frequencies, are worked out here.
            saved = model.state_dict()
            for name, buffer in list(model.named_buffers()):
                if name not in saved:
                    path, _, leaf = name.rpartition(".")
                    setattr(
                        model.get_submodule(path),
                        leaf,
                        torch.empty_like(buffer, device=self.device),
                    )
            model.initialize_weights()
        model.eval().requires_grad_(False)
        return stored

    def _match(self, stored: dict[str, Recipe]) -> dict[str, Making]:
        """Follow transformers' own rules for renaming tensors and stacking experts."""
        experts: dict[str, dict[int, str]] = defaultdict(dict)
        for name in stored:
            if (number := number_in_name(name)) is not None:
                experts[role_name(name)][number] = name
        whole = roles_by_parameter(self.model, {name: (name, True) for name in stored})
        making = {target: [[stored[name]]] for target, (name, *_) in whole.items()}
        firsts = {role: (names[min(names)], False) for role, names in experts.items()}
        for target, roles in roles_by_parameter(self.model, firsts).items():
            numbers = sorted(experts[roles[0]])
            making[target] = [[stored[experts[role][n]] for role in roles] for n in numbers]
        for pair in self.model.all_tied_weights_keys.items():
            for one, other in (pair, pair[::-1]):
                if one not in making and other in making:
                    making[one] = making[other]
        return making

    def _find_layers(self) -> list[torch.nn.Module]:
        lists = (
            m for m in self.model.get_decoder().modules() if isinstance(m, torch.nn.ModuleList)
        )
        layers = max(lists, key=lambda m: sum(p.numel() for p in m.parameters()), default=None)
        if not layers:
            raise self._unfit("it has no list of layers")
        for name, wanted in self.model.state_dict().items():
            if self._runs(self.model.get_submodule(name.rpartition(".")[0])):
                recipes = [recipe for member in self._making.get(name, ()) for recipe in member]
                if sum(math.prod(recipe.shape) for recipe in recipes) != wanted.numel():
                    raise self._unfit(f"no tensor is its '{name}' of shape {tuple(wanted.shape)}")
        return list(layers)

    def _runs(self, module: torch.nn.Module) -> bool:
        """Whether it is the language model's, and not of another part such as an image encoder."""
        path, decoder = f"{self._paths[module]}.", self._paths[self.model.get_decoder()]
        is_base = path.startswith(f"{self.model.base_model_prefix}.")
        return not decoder or not is_base or path.startswith(f"{decoder}.")

    def _try_without_layers(self) -> int:
        """Find out what the model expects back from a layer, and return the rows' width."""
        blanks, given = self._outside(self.source.tensors, lambda _: False), list[torch.Tensor]()
        for in_tuples in (False, True):
            self._in_tuples = in_tuples
            given.clear()
            # The wrong guess can fail in any way.
            with suppress(Exception), self._stubs(lambda hidden, _: given.append(hidden)):
                inputs = self.head_inputs(partial(self._forward, blanks, np.zeros(2, np.int64)))
                is_chain = len({(hidden.data_ptr(), hidden.shape) for hidden in given}) == 1
                shapes = given[0].shape[:-1], inputs.shape[:-1]
                if is_chain and len(given) == len(self._layers) and shapes == ((1, 2), (1, 2)):
                    return int(given[0].shape[-1])
        raise self._unfit("its layers do not simply hand one stream to each other")

    def head_inputs(self, run: Callable[[], object]) -> torch.Tensor:
        """Run the model up to its head."""
        with self.model.get_output_embeddings().register_forward_pre_hook(_stop):
            try:
                run()
            except _StopError as stop:
                inputs: torch.Tensor = stop.args[0]
                return inputs
        raise self._unfit("it does not call its head")

    def _unfit(self, problem: str) -> UnsupportedModelError:
        return UnsupportedModelError(
            f"cannot calibrate {self.label} in transformers' {type(self.model).__name__}: "
            f"{problem}; {USE_IMATRIX}"
        )

    def _origins(self, module: torch.nn.Module) -> list[str]:
        return self._origins_of(self._parameters(module).values())

    def _origins_of(self, parameters: Iterable[str]) -> list[str]:
        recipes = (recipe for p in parameters for member in self._making[p] for recipe in member)
        return list(dict.fromkeys(name for recipe in recipes for name in recipe.origins))

    def _read(self, parameters: Iterable[str], tensors: Tensors) -> Weights:
        """Return what these parameters are made of, under the source's names."""
        read = {}
        for name in self._origins_of(parameters):
            tensor = tensors[name]
            if tensor.dtype.is_plain and not tensor.dtype.is_float:
                values = self.pipeline.read(name, tensor.array)
            else:
                values = self.read_floats(name, tensor).astype(np.float32, copy=False)
            read[name] = torch.from_numpy(values)
        return read

    def _make(self, parameter: str, read: Weights) -> torch.Tensor:
        members = []
        for member in self._making[parameter]:
            pieces = [self._follow(recipe, read) for recipe in member]
            members.append(torch.cat(pieces) if pieces[1:] else pieces[0])
        shape = self.model.get_parameter_or_buffer(parameter).shape
        return (torch.stack(members) if members[1:] else members[0]).reshape(shape).contiguous()

    def _follow(self, recipe: Recipe, read: Weights) -> torch.Tensor:
        offset = sum(move.offset for move in recipe.moves if isinstance(move, Add))
        moves = tuple(move for move in recipe.moves if not isinstance(move, Add))
        plain = recipe._replace(moves=moves, is_matrix=False)
        made = translated(read, {"": plain}, torch.float32)[""].to(self.device)
        return made + offset if offset else made

    def _outside(self, tensors: Tensors, is_needed: Callable[[torch.nn.Module], bool]) -> Weights:
        read = self._read(parameters := self._around(is_needed), tensors)
        return self._blanks | {name: self._make(name, read) for name in parameters}

    def _around(self, is_needed: Callable[[torch.nn.Module], bool]) -> list[str]:
        """Name the parameters outside the layers that run and are needed."""
        modules = ((n, self.model.get_submodule(n.rpartition(".")[0])) for n in self._blanks)
        return [name for name, module in modules if self._runs(module) and is_needed(module)]

    @cached_property
    def _blanks(self) -> Weights:
        """Zeros of no size, for every weight outside the layers."""
        inside, blanks = tuple(f"{self._paths[layer]}." for layer in self._layers), {}
        for name, blank in self.model.state_dict().items():
            if not name.startswith(inside):
                dtype = torch.float32 if blank.is_floating_point() else blank.dtype
                blanks[name] = torch.zeros((), dtype=dtype, device=self.device).expand(blank.shape)
        return blanks

    def _parameters(self, module: torch.nn.Module) -> dict[str, str]:
        """Return the model's name for each of the module's."""
        return {name: f"{self._paths[module]}.{name}" for name in module.state_dict()}

    def row_origins(self, number: int, names: Container[str]) -> dict[tuple[str, int], Weights]:
        """Say where the rows of these matrices lie among the outputs of a layer's products.

        The keys are a parameter and the axis that is multiplied. To find out, each weight is
        replaced by the number of its row, and the parameter is made of those.
        """
        found: dict[tuple[str, int], Weights] = defaultdict(dict)
        for own, parameter in self._parameters(self._layers[number]).items():
            origins = self._origins_of([parameter])
            if not all(name in names for name in origins):
                continue
            numbers, read, start = {}, {}, 0
            for name in origins:
                rows, columns = matrix_shape(self.source, name)
                numbers[name] = torch.arange(start, start := start + rows, dtype=torch.float32)
                marks = numbers[name][:, None].expand(rows, columns)
                is_turned = self.source.tensors[name].transposed
                is_turned |= self.source.roles.is_transposed(name)
                read[name] = marks.T if is_turned else marks
            made = self._make(parameter, read).cpu()
            for axis, marks in ((-1, made), (-2, made.mT)) if made.ndim == 2 else ():
                if (marks == marks[:, :1]).all():
                    marks, places = marks[:, 0].sort()
                    for name, wanted in numbers.items():
                        if len(mine := places[torch.isin(marks, wanted)]) == len(wanted):
                            found[own, axis][name] = mine.to(self.device)
        return found

    @contextmanager
    def _stubs(self, call: Callable[[torch.Tensor, _Call], torch.Tensor | None]) -> Iterator[None]:
        """Put `call` in each layer's place. If it returns nothing, the rows go on unchanged."""

        def stub(*arguments: Any, **keywords: Any) -> object:
            hidden = arguments[0] if arguments else keywords.pop("hidden_states")
            changed = call(hidden, _Call(arguments[1:], keywords))
            hidden = hidden if changed is None else changed
            return (hidden, None, None) if self._in_tuples else hidden

        try:
            for layer in self._layers:
                layer.forward = stub
            yield
        finally:
            for layer in self._layers:
                vars(layer).pop("forward", None)

    def _forward(self, weights: Weights, ids: Array) -> torch.Tensor:
        inputs = {"input_ids": torch.from_numpy(ids)[None].to(self.device), "use_cache": False}
        output = functional_call(self.model, weights, (), inputs, tie_weights=False)
        logits: torch.Tensor = output.logits
        return logits[0]

    def embed(self, tensors: Tensors, windows: Windows) -> Stream:
        head = self.model.get_output_embeddings()
        weights = self._outside(tensors, lambda module: module is not head)
        rows, context = [], []

        def note(calls: list[_Call], hidden: torch.Tensor, call: _Call) -> None:
            calls.append(call)
            if len(calls) == len(self._layers):
                raise _StopError(hidden)

        for window in windows:
            context.append(calls := list[_Call]())
            try:
                with self._stubs(partial(note, calls)):
                    self._forward(weights, window)
            except _StopError as stop:
                rows.append(stop.args[0][0].cpu().numpy())
        return Stream(np.concatenate(rows), windows, context)

    def can_resume(self, stream: Stream) -> bool:
        """Some layers leave their keys and values in a dict, for later ones."""
        given = (
            v for call in stream.context[0] for v in (*call.arguments, *call.keywords.values())
        )
        return not any(isinstance(value, MutableMapping) for value in given)

    def layer_weights(self, number: int, tensors: Tensors) -> Weights:
        held, weights = self.held(number, tensors), {}
        for name, parameter in self._parameters(self._layers[number]).items():
            origins = self._origins_of([parameter])
            # It is held under each of its origins, so that a change to any of them shows.
            if not all(parameter in held.get(origin, (None, ()))[1] for origin in origins):
                loaded = self._make(parameter, self._read([parameter], tensors))
                for origin in origins:
                    held.setdefault(origin, (tensors[origin], {}))[1][parameter] = loaded
            weights[name] = held[origins[0]][1][parameter]
        return weights

    def call_layer(
        self, number: int, weights: Weights, hidden: torch.Tensor, stream: Stream, window: int
    ) -> torch.Tensor:
        """Return a layer's output for one window's rows."""
        arguments, keywords = stream.context[window][number]
        given = (hidden[None], *arguments)
        output = functional_call(self._layers[number], weights, given, keywords, tie_weights=False)
        rows: torch.Tensor = output[0] if isinstance(output, tuple) else output
        return rows[0]

    def uses(self, number: int, weights: Weights) -> dict[int, "_Matrix"]:
        """Return a layer's matrices, by the address of their memory."""
        path, found = self._paths[self._layers[number]], {}
        for name, weight in weights.items():
            if weight.ndim in (2, 3):
                making = self._making[f"{path}.{name}"]
                found[weight.untyped_storage().data_ptr()] = _Matrix(
                    name, weight, making, self.source
                )
        return found

    def layer(self, number: int, tensors: Tensors) -> Layer:
        weights = self.layer_weights(number, tensors)
        matrices = self.uses(number, weights)

        def forward(stream: Stream, step: Step, products: list[Product] | None) -> None:
            rows = stream.rows[step.rows]
            hidden, watch = torch.tensor(rows, device=self.device), Watch(matrices, len(rows))
            with nullcontext() if products is None else watch:
                output = self.call_layer(number, weights, hidden, stream, step.windows[0])
            rows[...] = output.cpu().numpy()
            if products is not None:
                products += watch.products()

        return forward

    def head(self, tensors: Tensors) -> "TorchHead":
        self.release()
        return TorchHead(self, self._outside(tensors, _is_not_table))

    def call_head(self, weights: Weights, hidden: torch.Tensor) -> torch.Tensor:
        """Return the logits for the last layer's output."""
        with self._stubs(lambda *_: hidden[None]):
            return self._forward(weights, np.zeros(len(hidden), np.int64))

    def check_memory(self, layer_weights: int, other_bytes: int) -> None:
        needed = layer_weights * F32.block_bytes + other_bytes
        if self.device.type == "cuda":
            free = torch.cuda.mem_get_info(self.device)[0]
            check_fits(needed, free, f"memory on {self.device}", "choose another --device")
        needed = needed if self.device.type == "cpu" else other_bytes
        check_fits(needed, system.available_memory(), "memory", "free some")

    @contextmanager
    def working(self) -> Iterator[None]:
        before = torch.get_num_threads()
        torch.set_num_threads(self.pipeline.local_threads)
        try:
            with super().working(), torch.no_grad(), settings.quietly():
                yield
        except torch.OutOfMemoryError:
            raise MemoryError(f"{self.device} ran out of memory; choose another --device") from None
        finally:
            torch.set_num_threads(before)


@dataclass
class TorchHead:
    model: OnTorch
    weights: Weights

    def final_norm(self, hidden: Floats) -> Floats:
        def before_head(rows: torch.Tensor) -> torch.Tensor:
            return self.model.head_inputs(partial(self.model.call_head, self.weights, rows))[0]

        return self._in_pieces(before_head, hidden)

    def logits(self, hidden: Floats) -> Floats:
        logits = self._in_pieces(partial(self.model.call_head, self.weights), hidden)
        if not np.isfinite(logits).all():
            raise self.model.not_finite("the head")
        return logits

    def _in_pieces(
        self, function: Callable[[torch.Tensor], torch.Tensor], hidden: Floats
    ) -> Floats:
        pieces = torch.tensor(hidden, device=self.model.device).split(self.model.longest_window)
        return np.concatenate([function(piece).cpu().numpy() for piece in pieces])


class _Matrix:
    """A parameter, and the source's tensors that it is made of."""

    def __init__(self, name: str, weight: torch.Tensor, making: Making, source: Source) -> None:
        self.name, self.weight, self._making, self._source = name, weight, making, source

    def parts(self, expert: int | None, axis: int) -> Iterator[tuple[str, Array | None]]:
        """Yield each tensor whose columns are the parameter's `axis`, with any change of order.

        The order has the source's column for each of the parameter's.
        """
        for recipe in self._making[expert or 0] if self._making[1:] else self._making[0]:
            for part in recipe.parts[expert or 0] if recipe.parts[1:] else recipe.parts[0]:
                columns = -2 if self._source.roles.is_transposed(part.name) else -1
                order = None
                for move in (*part.before, *part.after, *recipe.moves):
                    if isinstance(move, Reshape):
                        break
                    if isinstance(move, Transpose):
                        columns = -3 - columns
                    elif isinstance(move, Interleave) and move.axis == columns:
                        moved = move.order(self.weight.shape[axis])
                        order = moved if order is None else order[moved]
                else:
                    if columns == axis:
                        yield part.name, order


class _Seen(NamedTuple):
    matrix: _Matrix
    expert: int | None
    axis: int  # of the parameter, along which it was multiplied
    inputs: torch.Tensor
    tokens: torch.Tensor | None
    outputs: torch.Tensor


# The products that a layer may use: the place of the rows among the arguments, and the axis of the
# matrix after them that they meet.
_PRODUCTS: dict[object, tuple[int, int]] = {
    torch.nn.functional.linear: (0, -1),
    torch.addmm: (1, -2),
    **dict.fromkeys(
        (torch.matmul, torch.mm, torch.Tensor.matmul, torch.Tensor.__matmul__), (0, -2)
    ),
}


class Watch(TorchFunctionMode):
    """Notes the input of each product with one of these matrices, whichever module makes it."""

    def __init__(self, matrices: Mapping[int, _Matrix], tokens: int) -> None:
        super().__init__()
        self._matrices, self._tokens = matrices, tokens
        self._picked: torch.Tensor | None = None  # the tokens that were last chosen for an expert
        self.seen: list[_Seen] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.Tensor.__getitem__ and args[0].ndim == 2 and len(args[0]) == self._tokens:
            if (
                isinstance(args[1], torch.Tensor)
                and args[1].ndim == 1
                and args[1].dtype == torch.int64
            ):
                self._picked = args[1]
        elif func in _PRODUCTS and len(args) > _PRODUCTS[func][0] + 1:
            place, axis = _PRODUCTS[func]
            inputs, weight = args[place : place + 2]
            matrix = self._matrices.get(weight.untyped_storage().data_ptr())
            if matrix and weight.ndim == 2:
                expert = tokens = None
                if matrix.weight.ndim == 3:
                    expert = weight.storage_offset() - matrix.weight.storage_offset()
                    expert //= matrix.weight.stride(0)
                    is_picked = self._picked is not None and len(self._picked) == len(inputs)
                    tokens = self._picked if is_picked else None
                own_axis = -1 if weight.stride(axis) == 1 else -2
                self.seen.append(_Seen(matrix, expert, own_axis, inputs, tokens, result))
        return result

    def products(self) -> list[Product]:
        """Matrices that were given the same tensor, and have the same columns, share a product."""
        found: dict[object, Product] = {}
        for matrix, expert, axis, inputs, tokens, _ in self.seen:
            for name, order in matrix.parts(expert, axis):
                key = id(inputs), expert, None if order is None else order.tobytes()
                if key not in found:
                    rows = inputs.reshape(-1, inputs.shape[-1]).cpu().numpy()
                    rows = rows.copy() if order is None else rows.take(np.argsort(order), 1)
                    picks = None if tokens is None else tokens.cpu().numpy()
                    own = number_in_name(name) if expert is None else expert
                    found[key] = Product((), own, rows, picks)
                if name not in found[key].names:
                    found[key] = found[key]._replace(names=(*found[key].names, name))
        return list(found.values())
