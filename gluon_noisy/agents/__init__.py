"""The paper's agents, written on gluon_noisy's public API. They need the ``agents`` extra."""

try:
    from .run.evaluation import evaluate
    from .run.policy import load_policy
    from .run.training import resume, train
except ModuleNotFoundError as error:
    raise ImportError(
        f"the agents need the agents extra ({error.name} is missing): "
        "run `pip install '.[agents]'` in the gluon_noisy folder"
    ) from error

__all__ = ["evaluate", "load_policy", "resume", "train"]
