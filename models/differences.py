"""Whether a format keeps a model's settings: they are written, read back and compared."""

import math
from dataclasses import fields, replace
from typing import Any

from .config import config_from_settings
from .rope import TOLERANCE, Rope
from .settings import Settings


def differences(given: Settings, kept: Settings) -> list[str]:
    """Describe each setting that differs, by config.json's key where that shows it."""
    names = [field.name for field in fields(Settings)]
    changed = [name for name in names if not _same(getattr(given, name), getattr(kept, name))]
    if not changed:
        return []
    exact = replace(given, **{name: getattr(kept, name) for name in changed})
    old, new = _config(given), _config(exact)
    return [
        f"'{key}': {old.get(key)!r:.80} as {new.get(key)!r:.80}"
        for key in old | new
        if not _same(old.get(key), new.get(key))
    ] or [f"it with other {name}" for name in changed]


def _config(settings: Settings) -> dict[str, Any]:
    config = config_from_settings(settings)
    scaling = config.pop("rope_scaling", None) or {}
    return config | {"rope_type": "default", "pooling": settings.pooling} | scaling


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=TOLERANCE)
    if isinstance(first, Rope) and isinstance(second, Rope):
        return first.turns_like(second)
    if isinstance(first, tuple) and isinstance(second, tuple):  # a value for each layer
        return all(_same(*pair) for pair in set(zip(first, second, strict=True)))
    return bool(first == second)
