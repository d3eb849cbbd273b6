"""`planner.moe` as one of the implementations of transformers' expert layers."""

from functools import partial

from planner.model.errors import InvalidProblemError, UnsupportedError
from planner.ops.checks import expect_flag


def register_transformers(*, batch_invariant: bool = False, precision: str | None = None) -> None:
    """Let transformers load a model with `experts_implementation="planner"`.

    The options are `moe`'s, and `precision` is for fp8 checkpoints. They hold for every model, until this is
    called again.
    """
    batch_invariant = expect_flag("batch_invariant", batch_invariant)
    if precision not in (None, "strict", "fp8"):
        raise InvalidProblemError(f"precision is {precision!r}; give 'strict' or 'fp8'")
    try:
        from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
        from transformers.integrations.moe import ExpertsInterface
    except ImportError as error:
        raise UnsupportedError(
            f"register_transformers needs transformers 5 ({error}): pip install -U transformers"
        ) from error
    from planner.torch.huggingface import fp8, layers, models

    forward = partial(layers.forward, batch_invariant=True) if batch_invariant else layers.forward
    ExpertsInterface.register(models.NAME, forward)
    fp8.Linear.options = {"batch_invariant": batch_invariant, "precision": precision}
    FP8ExpertsInterface.register(models.NAME, partial(layers.forward, **fp8.Linear.options))
    models.guard()
