"""The direct path of `matmul` and `grouped_matmul`, which autograd does not see."""

from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from planner.arrays.coded import Coded
from planner.checking.calls import Options
from planner.routing import placement
from planner.running.bounded import Bounded
from planner.running.dispatch import Dispatcher

if TYPE_CHECKING:  # It loads the compiler's cache, which is too slow for `import planner`.
    from planner.running.replays import Repeats

REPEATS: Bounded["Repeats"] = Bounded(2048)  # of the layers' calls, which hold these dispatchers' runners
VERDICTS: Bounded[Any] = Bounded(1024)  # of `accelerate()`, on other libraries' calls
HANDOVERS: Bounded[bool] = Bounded(4096)  # whether a layer's first product quantises for the second


@lru_cache(maxsize=64)
def dispatcher_for(*fields: Any) -> Dispatcher:
    """The plan cache behind `matmul` and `grouped_matmul`: one bounded dispatcher for each set of Options."""
    options = Options(*fields)
    return Dispatcher(options, partial(placement.winner, options=options))


def choose_afresh() -> None:
    """After tuning."""
    dispatcher_for.cache_clear()
    REPEATS.clear()
    VERDICTS.clear()
    HANDOVERS.clear()
    placement.winner_at_edge.cache_clear()


def multiply(
    a: Any,
    b: Any,
    offsets: Any,
    out_dtype: str | None = None,
    *,
    activation: str | None = None,
    batch_invariant: bool = False,
    out: Any = None,
    **terms: Any,
) -> Any:
    """`grouped_matmul`, for the layers."""
    precision = b.format.precision if isinstance(b, Coded) else None
    dispatcher = dispatcher_for(True, activation, out_dtype, precision, "auto", batch_invariant)
    return dispatcher.run((a, b, out, terms, 1.0, offsets, None), None, None)
