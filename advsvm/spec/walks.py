"""The one traversal of a tree whose parts may be shared.

It visits each distinct part once and keeps its own stack. So its time is linear in those parts,
however often they recur, and no depth meets Python's limit on recursion.
"""

from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

Part = TypeVar("Part", bound=Hashable)
Value = TypeVar("Value")


def children_first(
    root: Part, below: Callable[[Part], Iterable[Part]], done: Container[Part]
) -> Iterator[Part]:
    """The root and the parts that are reached from it, each after all that lie ``below`` it.

    What is ``done`` is not entered. The caller adds each part to it before taking the next.
    """
    path = [] if root in done else [(root, iter(below(root)))]
    while path:
        for child in path[-1][1]:
            if child not in done:
                path.append((child, iter(below(child))))
                break
        else:
            yield path.pop()[0]


def bottom_up(
    root: Part,
    below: Callable[[Part], Iterable[Part]],
    compute: Callable[[Part], Value],
    known: dict[Part, Value],
) -> Value:
    """``compute(root)``, once the same is ``known`` of all that lies ``below`` it."""
    if root not in known:
        for part in children_first(root, below, known):
            known[part] = compute(part)
    return known[root]


def parents_first(roots: Iterable[Part], below: Callable[[Part], Sequence[Part]]) -> list[Part]:
    """The distinct parts that are reached from the roots, each before all that lie below it."""
    done: dict[Part, None] = {}

    def backwards(part: Part) -> Sequence[Part]:
        return below(part)[::-1]

    for root in reversed(list(roots)):
        for part in children_first(root, backwards, done):
            done[part] = None
    return list(reversed(done))
