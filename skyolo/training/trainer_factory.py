"""Building the `Trainer` of a setup, with its teachers if it has any."""

import itertools
from contextlib import closing
from functools import partial
from typing import Any, cast

from skyolo.options.train import TrainOptions
from skyolo.training.distillation import DistilledNetwork
from skyolo.training.distributed import DistributedContext
from skyolo.training.setup import TrainingSetup
from skyolo.training.teachers import build_teacher
from skyolo.training.trainer import Trainer

ADAPTER_BATCH_COUNT = 8


def build_trainer(setup: TrainingSetup, options: TrainOptions, distributed: DistributedContext) -> Trainer:
    """Return a trainer at the start of its run. Its `extra_state` has what a resumed run needs to find its teachers."""
    teachers = []
    extra_state: dict[str, Any] = {}
    if setup.teacher:
        teachers.append(build_teacher(setup.teacher, setup.network, setup.info, setup.data, options))
        extra_state |= {"teacher_checksum": setup.teacher.compute_checksum()}
    if setup.kept_classes:
        setup.kept_classes.mark_unlabeled(setup.data)
        teachers.append(setup.kept_classes.build_teacher(setup.info.channels))
        extra_state |= {"kept_classes": setup.kept_classes.to_state()}
    if not teachers:
        return Trainer(setup, options, distributed)
    trainer = Trainer(setup, options, distributed, partial(DistilledNetwork, teachers=teachers))
    trainer.extra_state |= extra_state
    if not options.resume:
        _fit_adapters(trainer)
    return trainer


def _fit_adapters(trainer: Trainer) -> None:
    """Fit the adapters to rank 0's first batches, and give every rank the result."""
    model, distributed = cast(DistilledNetwork, trainer.model), trainer.distributed

    def fit_on_first_batches() -> None:
        trainer.setup.data.images.fill_cache(trainer.loader.worker_count)  # an uncached crop decodes its whole scene
        with closing(trainer.loader.iterate_epoch(0)) as batches:
            model.fit_adapters(batch.images for batch in itertools.islice(batches, ADAPTER_BATCH_COUNT))

    distributed.broadcast_object(fit_on_first_batches)
    distributed.broadcast_tensors(parameter.detach() for parameter in model.adapters.parameters())
