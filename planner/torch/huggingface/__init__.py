"""`planner.moe` as one of the implementations of transformers' expert layers."""

from functools import partial

from planner.model.errors import UnsupportedError
from planner.ops.checks import expect_flag


def register_transformers(*, batch_invariant: bool = False) -> None:
    """Let transformers load a model with `experts_implementation="planner"`.

    `batch_invariant` is `moe`'s. It holds for every model, until this is called again.
    """
    batch_invariant = expect_flag("batch_invariant", batch_invariant)
    try:
        from transformers.integrations.moe import ExpertsInterface
    except ImportError as error:
        raise UnsupportedError(
            f"register_transformers needs transformers 5 ({error}): pip install -U transformers"
        ) from error
    from planner.torch.huggingface import layers, models

    forward = partial(layers.forward, batch_invariant=True) if batch_invariant else layers.forward
    ExpertsInterface.register(models.NAME, forward)
    models.guard()
