"""What --calibrate, --imatrix and --size add to conversions, in three steps.

collect  runs the text through a stage, and gives the statistics of its matrices' inputs
choose   finds the types for a size, from each matrix's effect and each type's error
round    makes blocks from the statistics, and keeps them by tensor and type

Statistics take far more room than blocks, so a stage is rounded as soon as it is collected, to
every type that any file wants. --refine rounds again by the output's gradients, and then matches
each file to the original.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from threadpoolctl import threadpool_limits

from ...format.atomic import check_space
from ...format.dtypes import BF16, F32, Array, DType
from ...format.errors import FormatError, counted, some_tensors
from ...format.lazy import cached_property, needs_extra
from ...loader.packed import Floats
from ...models.ops.mixture import Mixture
from ...models.values import UnsupportedModelError
from ..divergence import Closeness
from ..quantizing.options import BUILTIN, RUNTIME, SELF, CalibrationOptions
from ..quantizing.policy import Choice, Choices
from ..running.pipeline import Pipeline
from ..source import Notices, Source
from ..tensors import Tensor, quantize, quantize_by_importance
from . import texts
from .collection import Input, Scarcity, collect, hessian_bytes, matrix_shape
from .gptq import Gradients, round_turn
from .hessians import Algebra, InputStatistics, importance_of
from .imatrix import match_imatrix, read_imatrix
from .layerwise import USE_IMATRIX, Layerwise, OnRuntime, OnSentences, Windows, on_runtime
from .matching import match
from .sensitivity import Group, measure_sensitivities
from .size_search import SAMPLE_EXPERTS, Candidates, Changes, Trials
from .texts import Texts
from .work import Work, digest_of

if TYPE_CHECKING:
    from .gradients import Differentiator

Wanted = dict[str, list[Choice]]  # the types that each tensor is to be rounded to

_TRIAL_TOKENS = 4096  # tell the types' errors apart about as well as the whole text does
_PROBE_TOKENS = 1024  # of the model's own text, if it is only for measuring sensitivities
_ROUNDING = "calibrating"


def implied_text(source: Source) -> str:
    """Name the text that --size and the coarsest types use unless they are given one."""
    return BUILTIN if texts.can_tokenize(source) else SELF


class Calibration:
    """One model's calibration, which serves any number of files.

    Making one, and `check`, raise every error that can be known before the long work starts.
    The work folder stays locked, and the tensors in it can be read, until `stack` closes.
    """

    def __init__(
        self, source: Source, options: CalibrationOptions, pipeline: Pipeline, stack: ExitStack
    ) -> None:
        self._source, self._options, self._pipeline, self._stack = source, options, pipeline, stack
        self._losses: dict[tuple[Group, ...], dict[Group, dict[DType, float]]] = {}
        self._importance: dict[str, Array] | None = None
        self._gradients: Mapping[str, Gradients] = {}
        self._text_name = options.calibrate or implied_text(source)
        if options.imatrix is None:
            _ = self._given_text, self._differentiator
        else:
            path = Path(options.imatrix)
            shapes = {n: matrix_shape(source, n) for n, t in source.tensors.items() if t.shape[1:]}
            matched = match_imatrix(read_imatrix(path), source, shapes, path)
            self._importance = {name: importance_of(values) for name, values in matched.items()}

    @cached_property
    def _model(self) -> Layerwise:
        if self._options.engine == RUNTIME:
            return on_runtime(self._source, self._pipeline)
        with needs_extra("torch"):
            from .on_torch import OnTorch
        return OnTorch(self._source, self._pipeline, self._options.device or "cpu")

    @cached_property
    def _differentiator(self) -> "Differentiator | None":
        if not self._options.refine:
            return None
        if isinstance(self._model, OnSentences):
            raise UnsupportedModelError(
                f"{self._model.label}: --refine is for models that predict text; leave it out"
            )
        with needs_extra("torch"):
            from .gradients import Differentiator
            from .on_torch import OnTorch
        if isinstance(self._model, OnTorch):
            return Differentiator(self._model)
        try:
            return Differentiator(OnTorch(self._source, self._pipeline, "cpu"))
        except UnsupportedModelError as error:
            problem = str(error).removesuffix(f"; {USE_IMATRIX}")
            raise UnsupportedModelError(f"with --refine, {problem}; leave that flag out") from None

    @cached_property
    def _writer(self) -> OnRuntime:
        """Each token of a model's own text takes all the layers, so only the runtime writes it."""
        try:
            return OnRuntime(self._source, self._pipeline)
        except UnsupportedModelError:
            raise UnsupportedModelError(
                f"{self._source.path}: only the runtime can have a model write its own text, and "
                "it cannot run this one; use --calibrate builtin or a file, with its tokenizer"
            ) from None

    @cached_property
    def _given_text(self) -> Texts | None:
        """None stands for the model's own, which it has yet to write."""
        model, wanted = self._model, self._text_name
        if wanted == SELF and isinstance(model, OnSentences):
            raise UnsupportedModelError(
                f"cannot calibrate {model.label} on its own text, since it writes none; use "
                f"--calibrate builtin or a file, with its tokenizer, or, {USE_IMATRIX}"
            )
        if wanted == SELF:
            _ = self._writer
            return None
        if not model.text.has_tokenizer:
            raise FormatError(
                f"{model.label}: it has no tokenizer to read the text with; name a folder that has "
                "one with --config, or use --calibrate self"
            )
        is_builtin = wanted == BUILTIN
        return texts.builtin_text(model) if is_builtin else texts.read_text(Path(wanted), model)

    @cached_property
    def _own_tokens(self) -> int:
        return texts.OWN_TOKENS if self._importance is None else _PROBE_TOKENS

    @cached_property
    def _texts(self) -> Texts:
        if self._given_text:
            return self._given_text
        if not (parts := list(self._work.load("text"))):
            parts = list(map(np.stack, texts.write_text(self._writer, self._own_tokens)))
            self._work.save("text", parts)
        return Texts(*map(list, parts))

    @cached_property
    def _work(self) -> Work:
        options = self._options
        if options.work_dir is None:
            return Work(self._pipeline.scratch_folder(), is_kept=False)
        settings: list[object] = [options.engine, (options.device or "cpu").partition(":")[0]]
        if given := self._given_text:
            settings += [len(given.held_out), *(w.tobytes() for part in given for w in part)]
        else:  # it depends on the tokenizer and the chat template too
            settings += [self._own_tokens, *chain(*sorted(self._source.assets.items()))]
        return Work.open(
            Path(options.work_dir), self._source, self._pipeline, settings, self._stack
        )

    def check(self, files: Sequence[Changes]) -> None:
        """Refuse files that lack the statistics, the memory or the disk that they need."""
        if self._importance is not None:
            covered = {self._source.tensors[name] for name in self._importance}
            for name, (dtype, _) in chain(*(changes.items() for changes in files)):
                if dtype.needs_importance and self._source.tensors[name] not in covered:
                    shown = self._source.given_name(name)
                    raise FormatError(
                        f"{self._options.imatrix}: it has no entry for '{shown}', which {dtype} "
                        "needs; give it another type with --tensor-type, or use --calibrate"
                    )
            return
        model, output = self._model, self._pipeline.output_bytes
        given = self._given_text
        tokens = sum(map(len, given.calibration)) if given else self._own_tokens
        rows = tokens * model.width * F32.block_bytes
        weights = max(
            sum(math.prod(self._source.tensors[name].shape) for name in names)
            for names in model.matrices
        )
        # A layer's Hessians, and the factor of the largest.
        sizes = [{hessian_bytes(model, name) for name in names} for names in model.matrices]
        model.check_memory(weights, rows + max(sum(each) + max(each, default=0) for each in sizes))

        # With a size to reach, the types start out larger than they will end.
        wanted = self._wanted(files)
        blocks = min(output, sum(t.nbytes for t in self._missing(wanted, self._work).values()))
        needed = blocks + self._expert_bytes(tokens) + 2 * rows * self._work.is_kept
        if differentiator := self._differentiator:
            differentiator.check_memory(tokens, min(texts.WINDOW, model.longest_window))
            needed += 2 * blocks + differentiator.disk_bytes(tokens) + 2 * rows * self._work.is_kept
        inside = self._work.folder / "blocks"
        is_beside = self._work.folder.stat().st_dev == self._pipeline.near.parent.stat().st_dev
        check_space(
            inside if self._work.is_kept else self._pipeline.near, needed + output * is_beside
        )

    def _expert_bytes(self, tokens: int) -> int:
        """Return the room that the rows of a layer's experts take while they wait."""
        if not isinstance(self._model, OnRuntime):
            return 0
        ops, width = self._model.spec.ops(Mixture).values(), self._model.width
        floats = max((op.experts_used * (width + op.expert_width) for op in ops), default=0)
        return tokens * floats * BF16.block_bytes

    # Choose.

    def _candidates(self, choices: Choices) -> Candidates:
        calibrated = self._stage_of if self._importance is None else self._importance
        return Candidates(self._source, choices, calibrated.keys())

    def check_size(self, choices: Choices, limit: int, size_of: Callable[[Changes], int]) -> None:
        self._candidates(choices).check_reachable(limit, size_of)

    def choose(self, choices: Choices, limit: int, size_of: Callable[[Changes], int]) -> Choices:
        """Choose types for which `size_of` is within the limit, starting from those for q8_0.

        Only the first call measures. Further sizes take no time.
        """
        candidates = self._candidates(choices)
        groups = tuple(candidates.groups)
        if groups not in self._losses:
            self._losses[groups] = self._measure(groups)
        changes = candidates.best(self._losses[groups], limit, size_of)
        return Choices(dict(changes), choices.unquantized)

    def _measure(self, groups: Sequence[Group]) -> dict[Group, dict[DType, float]]:
        names = set(chain(*groups))
        try:
            model, windows = self._model, self._texts.calibration
        except UnsupportedModelError:
            self._source.notices.tell(
                f"the {self._options.engine} engine cannot run this model, so its types were "
                "chosen by the weights' errors, and not by their effect on the output"
            )
            with threadpool_limits(1, "blas"):
                trials = Trials(self._source, groups, self._pipeline, Algebra())
                trials.add(self._known_inputs(names))
            return trials.losses(None, names.difference(self._importance or ()))
        with model.working():
            sensitivities = measure_sensitivities(model, windows, groups, self._work)
            trials = Trials(self._source, groups, self._pipeline, model.algebra)
            if self._importance is None:
                self._try_types(trials, windows, groups)
                idle = (group for group in groups if set(group).isdisjoint(self._stage_of))
                names = set(chain(*idle))
            trials.add(self._known_inputs(names))
        return trials.losses(sensitivities)

    def _try_types(self, trials: Trials, windows: Windows, groups: Sequence[Group]) -> None:
        model, work, names = self._model, self._work, set(chain(*groups))
        finished, under_way = (f"{word}-{digest_of(groups)}" for word in ("errors", "trying types"))
        if saved := list(work.load(finished)):
            trials.errors[...] = saved[0]
            return
        stride = max(1, sum(map(len, windows)) // _TRIAL_TOKENS)
        stream = model.embed(model.quick_tensors, windows[::stride])
        state: list[Array] = [stream.rows, trials.errors]
        count = model.layers + 1
        latest = count * model.can_resume(stream)
        for stage in work.stages(under_way, count, state, self._pipeline, latest=latest):
            wanted = [name for name in model.matrices[stage] if name in names]
            for turn in collect(model, stage, stream, wanted, work.folder, SAMPLE_EXPERTS):
                trials.add(turn)
        work.save(finished, [trials.errors])
        work.remove(under_way)

    def _known_inputs(self, names: Collection[str]) -> Iterator[Input]:
        """Yield what is known of some of each tensor's matrices without running the model."""
        for name in filter(names.__contains__, self._source.tensors):
            shape, known = matrix_shape(self._source, name), (self._importance or {}).get(name)
            count = math.prod(shape[:-2])
            for matrix in range(0, count, math.ceil(count / SAMPLE_EXPERTS)):
                row = None if known is None else known.reshape(count, -1)[matrix]
                if self._importance is None and name == self._model.embedding:
                    row = np.ones(shape[-1], np.float32)
                yield Input((name,), matrix, InputStatistics(row))

    # Round.

    @cached_property
    def _stage_of(self) -> dict[str, int]:
        return {name: n for n, names in enumerate(self._model.matrices) for name in names}

    def _owners(self, changes: Changes) -> dict[str, str]:
        """Return the tensor whose blocks each one gets. Tied ones take those of the last to run."""
        tensors, embedding = self._source.tensors, self._model.embedding
        wanted = _to_blocks(changes)
        running = [name for name in (embedding, *self._stage_of) if name in wanted]
        last = {(tensors[name], wanted[name]): name for name in running}
        origins = {name: (tensors[name], choice) for name, choice in wanted.items()}
        return {name: last[origin] for name, origin in origins.items() if origin in last}

    def _wanted(self, files: Sequence[Changes]) -> Wanted:
        wanted: Wanted = defaultdict(list)
        for changes in files:
            for name in dict.fromkeys(self._owners(changes).values()):
                wanted[name] += [changes[name]] * (changes[name] not in wanted[name])
        return wanted

    def _file_name(self, name: str, choice: Choice) -> str:
        """A tensor's own name may not suit a file."""
        return f"{digest_of([name])[:16]}.{choice.dtype}"

    def _plain(self, name: str, choice: Choice) -> Tensor:
        return quantize(self._source.tensors[name], choice.dtype, transpose=choice.transpose)

    def _missing(self, wanted: Wanted, work: Work) -> dict[tuple[str, Choice], Tensor]:
        pairs = ((name, choice) for name, choices in wanted.items() for choice in choices)
        return {p: self._plain(*p) for p in pairs if not work.has(self._file_name(*p))}

    def round(self, files: Sequence[Changes]) -> None:
        """In one pass, make the blocks that any of the files needs and the work folder lacks."""
        if self._importance is not None:
            return
        self.check(files)
        model, work, notices = self._model, self._work, self._source.notices
        wanted = self._wanted(files)
        missing, scarcity = self._missing(wanted, work), Scarcity(model)
        for saved in work.load("scarcity"):
            scarcity.methods[...] = saved
        with model.working():
            _ = self._expected
        self._round_pass(missing, work, {}, scarcity)
        if differentiator := self._differentiator:
            with differentiator.model.working():
                gradients = self._gradients = differentiator.measure(self._texts.calibration, work)
            dense = {name: choices for name, choices in wanted.items() if name in gradients}
            self._round_pass(self._missing(dense, self._second), self._second, gradients)
        tokens = counted(sum(map(len, self._texts.calibration)), "token")
        origins: dict[object, str] = {SELF: "that the model wrote", BUILTIN: "of the built-in text"}
        notices.tell(f"calibrated on {tokens} {origins.get(self._text_name, 'of the text')}")
        if kept := sum(map(len, wanted.values())) - len(missing):
            notices.tell(f"took {counted(kept, 'rounded tensor')} from the work folder")
        notices.tell(*scarcity.notices())

    def _round_pass(
        self,
        missing: Iterable[tuple[str, Choice]],
        work: Work,
        gradients: Mapping[str, Gradients],
        scarcity: Scarcity | None = None,
    ) -> None:
        model, effects = self._model, {name: own.tokens for name, own in gradients.items()}
        stages: dict[int, Wanted] = defaultdict(lambda: defaultdict(list))
        for name, choice in missing:
            stages[self._stage_of.get(name, -1)][name].append(choice)
        with model.working():
            if table := stages.pop(-1, None):  # an embedding that is only looked up
                self._round_stage(table, iter([list(self._known_inputs(table))]), work, {})
            if stages:
                stream = model.embed(model.quick_tensors, self._texts.calibration)
                count, latest = max(stages) + 1, min(stages) * model.can_resume(stream)
                state = [stream.rows]
                for stage in work.stages(_ROUNDING, count, state, self._pipeline, latest=latest):
                    turns = collect(model, stage, stream, stages[stage], work.folder, None, effects)
                    self._round_stage(stages[stage], turns, work, gradients, scarcity)
        work.remove(_ROUNDING)

    def _round_stage(
        self,
        wanted: Wanted,
        turns: Iterator[list[Input]],
        work: Work,
        gradients: Mapping[str, Gradients],
        scarcity: Scarcity | None = None,
    ) -> None:
        with ExitStack() as stack:
            files = {
                (name, choice.dtype.name): stack.enter_context(
                    work.writing(self._file_name(name, choice))
                )
                for name, choices in wanted.items()
                for choice in choices
            }
            for turn in turns:
                round_turn(
                    self._model, turn, wanted, files, work.folder, gradients, self._source.tensors
                )
                if scarcity:
                    scarcity.count(turn)
            if scarcity:
                work.save("scarcity", [scarcity.methods])

    def rounded(self, changes: Changes, notices: Notices) -> dict[str, Tensor]:
        """Return a file's tensors that are rounded better than plainly. Tied ones stay tied."""
        if self._importance is not None:
            return self._by_importance(_to_blocks(changes), self._importance, notices)
        return self._stored(changes, self._owners(changes), self._work)

    def _stored(self, changes: Changes, owners: dict[str, str], work: Work) -> dict[str, Tensor]:
        return {
            name: work.tensor(
                self._file_name(owner, changes[name]), self._plain(owner, changes[name])
            )
            for name, owner in owners.items()
        }

    def _by_importance(
        self, wanted: Changes, importance: dict[str, Array], notices: Notices
    ) -> dict[str, Tensor]:
        """These are rounded as they are written, since their statistics take no room."""
        tensors = self._source.tensors
        rounded = {
            (tensors[name], choice): quantize_by_importance(
                tensors[name], choice.dtype, importance[name], transpose=choice.transpose
            )
            for name, choice in wanted.items()
            if name in importance
        }
        covered = {tensor for tensor, _ in rounded}
        if others := [name for name in wanted if tensors[name] not in covered]:
            notices.tell(
                f"the importance matrix has no entry for {some_tensors(others)}: rounded plainly"
            )
        if unseen := sum(int(np.sum(~importance[n].any(-1))) for n in wanted if n in importance):
            notices.tell(
                f"the importance matrix saw no tokens for {unseen:,} of the experts' matrices: "
                "rounded plainly"
            )
        origins = {name: (tensors[name], choice) for name, choice in wanted.items()}
        return {name: rounded[origin] for name, origin in origins.items() if origin in rounded}

    # Assess.

    @cached_property
    def _expected(self) -> Floats:
        """The original's output for the held-out text. It is quick, and meets any bad weight."""
        if not (saved := list(self._work.load("expected"))):
            saved = [self._model.run(self._source.tensors, self._texts.held_out, "checking")]
            self._work.save("expected", saved)
        return saved[0]

    def assess(self, converted: Source) -> Closeness | None:
        """Compare a file's tensors with the original on the text that was held out."""
        if self._importance is not None:
            return None
        model = self._model
        with model.working():
            found = model.run(converted.tensors, self._texts.held_out, "comparing")
            original, ours = model.head(self._source.tensors), model.head(converted.tensors)
            return model.compare(self._texts.held_out, original, self._expected, [(ours, found)])[0]

    # Refine.

    @cached_property
    def _second(self) -> Work:
        """Holds the blocks that were rounded by the gradients."""
        return self._work.part("refined")

    def finish(self, converted: Source, changes: Changes) -> tuple[Source, Closeness | None]:
        """Assess a file. With --refine, take each further step only if it gives a closer one."""
        first, gradients = self.assess(converted), self._gradients
        if not (first and self._options.refine):
            return converted, first
        best, quality, taken = converted, first, list[str]()

        def attempt(step: str, tensors: dict[str, Tensor]) -> None:
            nonlocal best, quality
            tried = replace(best, tensors=best.tensors | tensors)
            found = self.assess(tried) if tensors else None
            if found and found.kl_divergence < quality.kl_divergence:
                best, quality = tried, found
                taken.append(f"{found.kl_divergence:.4g} by {step}")

        owners = self._owners(changes)
        dense = {name: owner for name, owner in owners.items() if owner in gradients}
        attempt("rounding again", self._stored(changes, dense, self._second))
        uses = Counter(dense.values())
        untied = {name: changes[name] for name, owner in dense.items() if uses[owner] == 1}
        types = [(name, tensor.dtype.name, name in owners) for name, tensor in best.tensors.items()]
        work = self._work.part(f"matched-{digest_of([types, len(taken)])}")
        with self._model.working():
            windows = self._texts.calibration
            matched = match(self._model, best.tensors, untied, windows, gradients, work)
        attempt("matching", matched)
        converted.notices.tell(
            f"--refine took the held-out KL divergence from {first.kl_divergence:.4g} to "
            + ", and to ".join(taken)
            if taken
            else "--refine came no closer on the held-out text, so the file is as without it"
        )
        return best, quality


def _to_blocks(changes: Changes) -> dict[str, Choice]:
    return {name: choice for name, choice in changes.items() if choice.dtype.has_blocks}
