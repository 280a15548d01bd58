"""Selection of items within a token budget."""

from collections.abc import Callable, Iterable


def take_within_budget[T](
    items: Iterable[T], count_tokens: Callable[[T], int], token_budget: float, min_count: int = 0
) -> list[T]:
    """Return the longest prefix of `items` that fits `token_budget`, but at least `min_count` items."""
    selected_items: list[T] = []
    for item in items:
        token_budget -= count_tokens(item)
        if token_budget < 0 and len(selected_items) >= min_count:
            break
        selected_items.append(item)
    return selected_items
