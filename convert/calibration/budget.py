"""Spending a number of bytes where they bring the output closest to the original."""

import heapq
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...format.dtypes import DType

_TRIES = 10  # two or three are usual


class Option(NamedTuple):
    size: int  # bytes
    loss: float  # the KL divergence that it is expected to add
    dtype: DType


def allocate(menus: Sequence[Sequence[Option]], budget: int) -> list[Option]:
    """Choose from each menu, always buying the upgrade that saves the most loss for each byte.

    If even the smallest options exceed the budget, those are given.
    """
    chosen = [min(menu, key=lambda option: option[:2]) for menu in menus]
    left = budget - sum(option.size for option in chosen)
    offers: list[tuple[float, int, int]] = []  # loss a byte, menu, place in the menu

    def offer(index: int) -> None:
        now = chosen[index]
        upgrades = [
            ((option.loss - now.loss) / (option.size - now.size), index, place)
            for place, option in enumerate(menus[index])
            if 0 < option.size - now.size <= left and option.loss < now.loss
        ]
        if upgrades:
            heapq.heappush(offers, min(upgrades))

    for index in range(len(menus)):
        offer(index)
    while offers:
        _, index, place = heapq.heappop(offers)
        extra = menus[index][place].size - chosen[index].size
        if extra <= left:
            chosen[index], left = menus[index][place], left - extra
        offer(index)
    return chosen


def fill(
    menus: Sequence[Sequence[Option]], limit: int, size_of: Callable[[list[Option]], int]
) -> list[Option] | None:
    """Give the best choice whose whole output, which `size_of` measures, is within `limit`."""
    best = None
    fits, too_large = -1, sum(max(option.size for option in menu) for menu in menus) + 1
    chosen = allocate(menus, budget := 0)
    for _ in range(_TRIES):  # since padding and headers change with the types
        slack = limit - size_of(chosen)
        if slack >= 0:
            best, fits = chosen, budget
        else:
            too_large = budget
        guess = min(sum(option.size for option in chosen) + slack, too_large - (slack >= 0))
        budget = guess if fits < guess < too_large else (fits + too_large) // 2
        before, chosen = chosen, allocate(menus, budget)
        if slack >= 0 and chosen == before:
            break
    return best
