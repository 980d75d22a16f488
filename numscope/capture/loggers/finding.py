"""Finds the loggers that `log_to` names, among those that the loop has made. It starts none."""

import functools
import sys
from collections.abc import Iterator
from typing import Any

from numscope.capture.loggers.libraries import Logger, MLflow, WeightsAndBiases
from numscope.errors import InputError
from numscope.tracing.runtime import find_instances

_WRITER_MODULES = "torch.utils.tensorboard", "tensorboardX"


def as_logger(given: Any) -> Logger | None:
    """Wrap a library's own object, or one of Lightning's loggers. None if it is neither."""
    kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(given).__mro__}
    names = {name for _, name in kinds}
    if "MLFlowLogger" in names:
        client = given.experiment
        return MLflow(given.run_id, lambda: client)
    if names & {"WandbLogger", "TensorBoardLogger"}:
        # Off rank 0 this is a stand-in, which gives None.
        return as_logger(given.experiment)
    if ("wandb", "Run") in kinds:
        return None if given.disabled else WeightsAndBiases(given)
    if ("mlflow", "Run") in kinds:
        mlflow = sys.modules["mlflow"]
        make_client = functools.partial(mlflow.MlflowClient, mlflow.get_tracking_uri())
        return MLflow(given.info.run_id, make_client)
    if "SummaryWriter" in names:
        from numscope.capture.loggers.tensorboard import SummaryWriter

        return SummaryWriter(given)
    return None


def active(name: str) -> Iterator[Any]:
    """Give a library's open run or writer, if there is one. MLflow keeps one for each thread."""
    if name == "wandb":
        yield getattr(sys.modules.get("wandb"), "run", None)
    elif name == "mlflow" and (mlflow := sys.modules.get("mlflow")):
        yield mlflow.active_run()
    elif name == "tensorboard":
        modules = filter(None, map(sys.modules.get, _WRITER_MODULES))
        writers = [each for module in modules for each in find_instances(module.SummaryWriter)]
        writers = [each for each in writers if getattr(each, "all_writers", None)]
        if len(writers) > 1:
            raise InputError(f"{len(writers)} SummaryWriters are open. Pass one, as log_to=writer")
        yield from writers
