"""A script in the shape of Megatron's pretrain_gpt.py. It resumes from `checkpoints`.

Its arguments are the keywords of `Loop` as JSON, its iterations, and how often it saves.
"""

import json
import multiprocessing
import shutil
import sys
from pathlib import Path

TRACKER = Path("checkpoints/latest_checkpointed_iteration.txt")


def folder(iteration):
    return TRACKER.parent / f"iter_{iteration:07d}"


def megatron_chunks(**config):
    from tests.te_on_cpu import megatron_gpt

    count = config.get("virtual_pipeline_model_parallel_size")
    return [megatron_gpt(vp_stage=stage, **config) for stage in (range(count) if count else [None])]


def pretrain(options, iterations, save_interval):
    import torch
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.strategies import filesystem_async

    from tests.stacks.megatron_loop import Loop

    if save_interval < iterations:
        # Megatron would spawn this process, which then takes seconds to import torch.
        filesystem_async._results_queue = multiprocessing.get_context("fork").Manager().Queue()
    loop = Loop(
        build=megatron_chunks, fused_wgrad=True, deallocate_pipeline_outputs=True, **options
    )
    model = loop.chunks[0]
    if TRACKER.exists():
        loop.iteration = int(TRACKER.read_text())
        state = dist_checkpointing.load(model.sharded_state_dict(), str(folder(loop.iteration)))
        model.load_state_dict(state)
        loop.optimizer.reload_model_params()
    for _ in range(iterations):
        if (loss := loop.step().loss) is not None:
            print("loss", loss, flush=True)
        if loop.iteration % save_interval == 0:
            loop.evaluate()
            folder(loop.iteration).mkdir(parents=True, exist_ok=True)
            dist_checkpointing.save(model.sharded_state_dict(), str(folder(loop.iteration)))
            if torch.distributed.get_rank() == 0:
                TRACKER.write_text(str(loop.iteration))
                shutil.rmtree(folder(loop.iteration - save_interval), ignore_errors=True)


if __name__ == "__main__":
    pretrain(*map(json.loads, sys.argv[1:]))
