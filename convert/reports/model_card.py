"""The texts that go with a release's GGUF files: its card, its plot and Ollama's Modelfile.

Names and tokens come from the model, so each is escaped for the language that it is written into.
"""

import html
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import yaml

from ...format.errors import FormatError, printable
from ...models.generation import generation_from_gguf
from ...models.ops import Pages, Recurrent
from ...models.spec import ModelSpec
from ...models.tokenizers import gguf_keys
from ...models.tokenizers.chat_template import ChatTemplate
from ...models.tokenizers.from_gguf import gguf_chat_templates, gguf_named_tokens, special_token_ids
from ..version import VERSION

PLOT = "quality.svg"
HUB_NAME = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)

_CONTEXT = 8192  # tokens that the advice on memory allows for
_WORKING_BYTES = 300e6  # llama.cpp's buffers, roughly
_MOST_KL = 0.05  # nats; the smallest file that is this close is the one to recommend
_LICENCE = re.compile(r"[a-z0-9][a-z0-9.+-]{0,60}")
_LINK = re.compile(r"https://[\w.-]+/[\w./%~+=?#-]*", re.ASCII)
# transformers' name for each sampling setting: Ollama's.
_PARAMETERS = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p")},
    "repetition_penalty": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
}
_SYSTEM, _FIRST, _ANSWER, _NEXT = "Be brief", "Name a tree", "The larch", "And another"


@dataclass(frozen=True)
class PackagedFile:
    """One rung of the ladder, as quality.json has it."""

    label: str  # "Q4_K_M"
    parts: list[str]  # the names of its files: one, unless it is sharded
    size: int  # bytes of all the parts
    bits_per_weight: float
    kl_divergence: float  # from the original: the mean, in nats
    kl_standard_error: float
    kl_99th_percentile: float
    top1_agreement: float  # from 0 to 1
    perplexity: float
    original_perplexity: float
    tokens: int  # that it was scored on
    recipe: str  # a digest of all that the file and its figures depend on


@dataclass(frozen=True)
class Release:
    name: str  # as the user or the model's card gives it
    stem: str  # of the files' names
    files: Sequence[PackagedFile]  # the smallest first
    vision: str | None  # the name of the vision tower's file
    base_model: str | None  # on the hub
    spec: ModelSpec
    metadata: Mapping[str, Any]  # of any of the files
    has_adapters: bool
    calibration: str  # "builtin", "self", "text" or "imatrix"
    is_refined: bool
    has_own_text: bool  # whether it was scored on the publisher's text, and not on ours

    @property
    def worthwhile(self) -> list[PackagedFile]:
        """The files that are closer than every smaller one."""
        found: list[PackagedFile] = []
        for file in self.files:
            found += [file] * (not found or file.kl_divergence < found[-1].kl_divergence)
        return found

    @property
    def recommended(self) -> PackagedFile:
        close = (file for file in self.worthwhile if file.kl_divergence <= _MOST_KL)
        return next(close, self.worthwhile[-1])


def card(release: Release) -> str:
    name, base = _markdown(release.name), release.base_model
    origin = f"[{_markdown(base)}](https://huggingface.co/{base})" if base else name
    merged = ", fine-tuned by merging in an adapter" * release.has_adapters
    sections = [
        f"---\n{yaml.safe_dump(_front_matter(release), sort_keys=False, width=math.inf)}---",
        f"# {name} in GGUF",
        f"These are quantised files of {origin}{merged}, for llama.cpp and the "
        f"programs that are built on it. If in doubt, take {_link(release.recommended)}.",
        *_files(release),
        *_memory(release),
        *_running(release),
        *_method(release),
    ]
    return "\n\n".join(sections) + "\n"


def shortcomings(release: Release) -> list[str]:
    """Say what the publisher may want to add or take away."""
    found = []
    if not release.base_model:
        found.append("the card names no base model; give its name on the hub with --base-model")
    if not release.metadata.get("general.license"):
        found.append("the card's licence is unknown; state it with --set general.license=ID")
    if gguf_keys.TEMPLATE in release.metadata and not _go_template(release.metadata):
        found.append("the Modelfile has no TEMPLATE, so Ollama must know the model's own")
    found += (
        f"{file.label} is no closer than a smaller file, so the card does not recommend it"
        for file in release.files
        if file not in release.worthwhile
    )
    return found


def _front_matter(release: Release) -> dict[str, Any]:
    fields: dict[str, Any] = {"model_name": printable(release.name)}
    if release.base_model:
        relation = "finetune" if release.has_adapters else "quantized"
        fields |= {"base_model": release.base_model, "base_model_relation": relation}
    licence, name, link = (
        str(release.metadata.get(f"general.license{key}", "")) for key in ("", ".name", ".link")
    )
    licences = [part.strip().lower() for part in licence.split(",")]
    if all(map(_LICENCE.fullmatch, licences)):
        fields["license"] = licences if licences[1:] else licences[0]
    else:  # the hub takes only its own identifiers
        fields["license"], name = "other" if licence else "unknown", name or licence
    if name := re.sub(r"[^a-z0-9.]+", "-", name.lower()).strip("-"):
        fields["license_name"] = name
    if release.base_model and re.fullmatch(r"\w[\w.-]*", link, re.ASCII):  # a file beside its card
        link = f"https://huggingface.co/{release.base_model}/blob/main/{link}"
    if _LINK.fullmatch(link):
        fields["license_link"] = link
    fields["pipeline_tag"] = "image-text-to-text" if release.vision else "text-generation"
    is_chat = gguf_keys.TEMPLATE in release.metadata
    return fields | {"tags": ["gguf", "llama.cpp", *["conversational"] * is_chat]}


def _files(release: Release) -> list[str]:
    rows = [
        (
            _link(file) + (f" ({len(file.parts)} parts)" if file.parts[1:] else ""),
            _size(file.size),
            f"{file.bits_per_weight:.2f}",
            f"{file.kl_divergence:.4f} ± {file.kl_standard_error:.4f}",
            f"{file.kl_99th_percentile:.3f}",
            f"{file.top1_agreement:.1%}",
        )
        for file in release.files
    ]
    heading = (
        "File",
        "Size",
        "Bits a weight",
        "KL divergence",
        "99% KL",
        "Top-1 agreement",
    )
    parts = [
        "## Files",
        _table(heading, rows),
        "KL divergence measures how far a file's predictions are from the original's: lower is "
        "better, and 0 is the same. One token in a hundred is further off than 99% KL. Top-1 "
        "agreement is how often both favour the same next token.",
        f"![KL divergence against size]({PLOT})",
    ]
    if release.vision:
        link = f"[{_markdown(release.vision)}]({release.vision})"
        parts.append(f"For images, take {link} too. The figures above are for text alone.")
    return parts


def _memory(release: Release) -> list[str]:
    spec = release.spec
    tokens, state = min(_CONTEXT, spec.context), 0
    for block in (block for layer in spec.layers for block in layer):
        kept = block.op.state(spec.width)
        if isinstance(kept, Pages):  # in f16
            positions = min(tokens, kept.window or tokens)
            state += 2 * positions * kept.heads * (kept.key_width + kept.value_width)
        elif isinstance(kept, Recurrent):
            state += 4 * kept.floats
    needs = {  # of files that need the same, the closest is the last
        f"{math.ceil((file.size + state + _WORKING_BYTES) / 1e8) / 10:.1f} GB": _link(file)
        for file in release.worthwhile
    }
    return [
        "## Which file to take",
        _table(("Free memory", "Closest file that fits"), list(needs.items())),
        f"These are estimates: the file, {_size(state)} for a context of {tokens:,} tokens, and "
        f"{_size(_WORKING_BYTES)} to work in.{' Images need more.' * bool(release.vision)}",
    ]


def _running(release: Release) -> list[str]:
    file, tokens = release.recommended.parts[0], min(_CONTEXT, release.spec.context)
    model = re.sub(r"[^a-z0-9.]+", "-", release.stem.lower()).strip("-.")[:80] or "model"
    options = f"-m {file}{f' --mmproj {release.vision}' * bool(release.vision)} -c {tokens}"
    ollama = [f"ollama create {model} -f Modelfile", f"ollama run {model}"]
    if (for_ollama := _for_ollama(release)).parts[1:]:
        ollama.insert(0, f"llama-convert {for_ollama.parts[0]} {_whole_name(release)}")
    return [
        "## Running",
        "With llama.cpp:",
        f"```sh\nllama-cli {options}\nllama-server {options}\n```",
        f"With Ollama, in a folder that has the Modelfile and {_link(for_ollama)}:",
        "```sh\n" + "\n".join(ollama) + "\n```",
        "To check a download:",
        "```sh\nsha256sum --check --ignore-missing SHA256SUMS\n```",
    ]


def _method(release: Release) -> list[str]:
    rounding = {
        "builtin": "calibrated on its built-in text, which is model-written",
        "self": "calibrated on text that the model wrote",
        "text": "calibrated on a text of the publisher's",
        "imatrix": "weighted by an importance matrix",
    }[release.calibration]
    text = "model-written prose, code, mathematics and other languages"
    if release.has_own_text:
        text = "a text of the publisher's"
    unseen = "" if release.calibration == "imatrix" else ", which no file was calibrated on"
    first = release.files[0]
    return [
        "## Method",
        f"llama-convert {VERSION} made the files. The rounding was {rounding}"
        f"{', and then refined' * release.is_refined}. Each finished file was run beside the "
        f"unquantised model, on {first.tokens:,} tokens of {text}{unseen}, in windows of up to 512 "
        f"tokens. The original's perplexity there is {first.original_perplexity:.2f}. KL is in "
        "nats, with the standard error of its mean. Figures from another text or program are not "
        "comparable with these. [quality.json](quality.json) has them in full.",
    ]


def _markdown(text: str) -> str:
    """Keep text from being read as markup, HTML or an address."""
    markup = r"[\\`*\[\]<>&|#!~$:@{}()]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\."
    return re.sub(markup, lambda found: f"&#{ord(found[0])};", printable(text))


def _link(file: PackagedFile) -> str:
    return f"[{_markdown(file.parts[0])}]({file.parts[0]})"


def _table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *rows))


def _size(size: float) -> str:
    unit, scale = ("GB", 1e9) if size >= 999.5e6 else ("MB", 1e6)
    return f"{size / scale:.3g} {unit}"


def plot(files: Sequence[PackagedFile], worthwhile: Sequence[PackagedFile]) -> str:
    """Return an SVG of KL, on a logarithmic axis, against size. A lossless file is on the floor."""
    left, right, top, bottom = 70, 620, 20, 320
    logs = {file.label: math.log10(max(file.kl_divergence, 1e-5)) for file in files}
    low, high = math.floor(min(logs.values())), math.floor(max(logs.values())) + 1
    span = max(files[-1].size - files[0].size, files[0].size / 4)
    step = 10.0 ** math.floor(math.log10(span / 2))
    step *= next(factor for factor in (1, 2, 5) if span / step / factor <= 6)
    first, last = math.floor(files[0].size / step), math.ceil(files[-1].size / step + 0.5)

    def x(size: float) -> float:
        return round(left + (right - left) * (size / step - first) / (last - first), 1)

    def y(log: float) -> float:
        return round(bottom - (bottom - top) * (log - low) / (high - low), 1)

    def text(x: float, y: float, content: str, anchor: str = "middle") -> str:
        return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{html.escape(content)}</text>'

    parts = ['<rect width="660" height="370" fill="white"/>']
    for log in range(low, high + 1):
        parts.append(f'<path d="M{left} {y(log)}H{right}" stroke="#ddd"/>')
        parts.append(text(left - 8, y(log) + 4, f"{10.0**log:.{max(-log, 0)}f}", "end"))
    for tick in range(first, last + 1):
        parts.append(f'<path d="M{x(tick * step)} {top}V{bottom}" stroke="#ddd"/>')
        parts.append(text(x(tick * step), bottom + 18, _size(tick * step)))
    parts.append(text((left + right) / 2, bottom + 40, "Size"))
    parts.append(f'<g transform="rotate(-90)">{text(-(top + bottom) / 2, 14, "KL divergence")}</g>')
    line = " ".join(f"{x(file.size)},{y(logs[file.label])}" for file in worthwhile)
    parts.append(f'<polyline points="{line}" fill="none" stroke="#2a6fb0"/>')
    labels: list[tuple[float, float]] = []
    for file in reversed(files):
        across, down = x(file.size), y(logs[file.label])
        parts.append(f'<circle cx="{across}" cy="{down}" r="4" fill="#2a6fb0"/>')
        down -= 6
        while any(abs(across - a) < 70 and abs(down - d) < 12 for a, d in labels):
            down -= 4  # until it is clear of the other labels
        labels.append((across, down))
        parts.append(text(across + 6, down, file.label, "start"))
    opening = '<svg xmlns="http://www.w3.org/2000/svg" width="660" height="370"'
    return "\n".join([f'{opening} font-family="sans-serif" font-size="12">', *parts, "</svg>\n"])


def _for_ollama(release: Release) -> PackagedFile:
    """Ollama reads no split file, so prefer the closest one that is whole."""
    chosen = release.recommended
    whole = [file for file in release.worthwhile if not file.parts[1:]]
    return whole[-1] if chosen.parts[1:] and whole else chosen


def _whole_name(release: Release) -> str:
    return f"{release.stem}-{_for_ollama(release).label}.gguf"


def modelfile(release: Release) -> str:
    metadata, lines = release.metadata, []
    if (file := _for_ollama(release)).parts[1:]:
        lines.append(f"# First join it: llama-convert {file.parts[0]} {_whole_name(release)}")
    lines += (f"FROM ./{name}" for name in (_whole_name(release), release.vision) if name)
    if template := _go_template(metadata):
        lines.append(f'TEMPLATE """{template}"""')
    ids, tokens = special_token_ids(metadata).get("eos_token_id", []), "tokenizer.ggml.tokens"
    settings = generation_from_gguf(metadata, release.name)
    stops = [metadata[tokens][number] for number in (ids if isinstance(ids, list) else [ids])]
    strings = settings.get("stop_strings") or []
    for stop in dict.fromkeys(stops + (strings if isinstance(strings, list) else [strings])):
        if isinstance(stop, str) and stop.strip() and stop.isprintable() and '"' not in stop:
            lines.append(f'PARAMETER stop "{stop}"')  # a Modelfile has no escapes
    settings.setdefault("repetition_penalty", 1)  # Ollama would add one that the model lacks
    for ours, theirs in _PARAMETERS.items():
        if type(settings.get(ours)) in (int, float):
            lines.append(f"PARAMETER {theirs} {settings[ours]}")
    return "\n".join(lines) + "\n"


def _go_template(metadata: Mapping[str, Any]) -> str | None:
    source = gguf_chat_templates(metadata).get("default")
    if source and "strftime_now" not in source:  # today's date would be fixed in it
        for in_parts in (False, True):  # templates for images want a list of parts
            with suppress(FormatError):
                if restated := _restated(source, metadata, in_parts=in_parts):
                    return restated
    return None


def _restated(source: str, metadata: Mapping[str, Any], *, in_parts: bool) -> str | None:
    """Restate a Jinja template in Go's language, as the texts that it puts between messages.

    Return None unless those give the same prompt as Jinja does, for each of several chats.
    """
    template = ChatTemplate(source, "")
    named = {"bos_token": "", "eos_token": "", **gguf_named_tokens(metadata)}
    added = named["bos_token"] if metadata.get(f"{gguf_keys.PREFIX}add_bos_token") else ""

    def render(system: str, *turns: str) -> str:
        roles = ["system", *("user", "assistant") * len(turns)]
        chat = [
            {"role": role, "content": [{"type": "text", "text": text}] if in_parts else text}
            for role, text in zip(roles, (system, *turns), strict=False)
            if text
        ]
        return template.render(chat, add_generation_prompt=True, **named).removeprefix(added)

    markers = _SYSTEM, _FIRST, _ANSWER, _NEXT
    if len(texts := re.split("|".join(markers), render(*markers))) != len(markers) + 1:
        return None
    before_system, after_system, before_answer, after_answer, prompt = texts
    opening = render("", _FIRST).partition(_FIRST)[0]
    for system in ("", "Rhyme"):
        for chat in (["One"], ["One", "Two", "Three", "Four", "Five"]):
            wanted = before_system + system + after_system if system else opening
            between = [*(before_answer, after_answer) * (len(chat) // 2), prompt]
            wanted += "".join(map(str.__add__, chat, between))
            if render(system, *chat) != wanted:
                return None
    after_question = _go(prompt)
    if prompt != before_answer:  # as where only a new answer opens with reasoning
        otherwise = "{{ else }}" + _go(before_answer) + "{{ end }}"
        after_question = "{{ if $last }}" + after_question + otherwise
    return (
        f"{{{{ if .System }}}}{_go(before_system)}{{{{ .System }}}}{_go(after_system)}"
        f"{{{{ else }}}}{_go(opening)}{{{{ end }}}}"
        "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
        '{{ if eq .Role "user" }}{{ .Content }}'
        f"{after_question}"
        '{{ else if eq .Role "assistant" }}{{ .Content }}'
        f"{{{{ if not $last }}}}{_go(after_answer)}{{{{ end }}}}"
        "{{ end }}{{ end }}"
    )


def _go(text: str) -> str:
    """Return text as a Go template prints it. Quotes would end the Modelfile's own string."""

    def is_plain(character: str) -> bool:
        return character.isprintable() and character not in '{}"\\'

    if all(is_plain(character) or character == "\n" for character in text):
        return text
    escaped = "".join(c if is_plain(c) else f"\\U{ord(c):08x}" for c in text)
    return f'{{{{ "{escaped}" }}}}'
