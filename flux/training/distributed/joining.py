"""Starting MPI."""

import atexit
import functools
import os
from contextlib import AbstractContextManager, nullcontext

from flux.devices.cores import thread_count
from flux.ranks import end_job_after_error, process_count, process_rank
from flux.training.distributed.watchdog import killed_after
from flux.training.distributed.world import World

JOIN_SECONDS = 300


@functools.cache
def join() -> World:
    """Meet the other ranks, once, and keep NumPy's BLAS to this one's share of the cores."""
    with _deadline():
        try:
            import threadpoolctl
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:  # mpi4py raises the second if it finds no MPI
            reason = str(error).partition("\n")[0]
            raise ImportError(
                f"distributed=True needs MPI ({reason}): pip install 'flux-nn[mpi]'"
            ) from error
        world = World(MPI)
    if world.size == 1 < process_count():
        raise RuntimeError(
            f"{process_count()} processes were started, but MPI has not connected them, so each "
            "would train alone. Use the mpiexec of the MPI library that mpi4py loads: "
            f"{MPI.get_vendor()[0]}."
        )
    atexit.unregister(end_job_after_error)
    atexit.register(world.leave)
    for library in threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers:
        library.set_num_threads(min(library.num_threads, thread_count()))
    return world


def _deadline() -> AbstractContextManager[None]:
    """MPI waits for ever for a rank that has exited without starting it."""
    seconds = os.environ.get("FLUX_JOIN_SECONDS") or str(JOIN_SECONDS)
    if not (seconds.isdecimal() and int(seconds)):
        raise ValueError(f"FLUX_JOIN_SECONDS must be a whole number above 0, not {seconds!r}.")
    last_words = (
        f"flux: rank {process_rank()} has waited {seconds} s for the others to call train, and "
        "ends the job. One has exited, or needs longer: then raise FLUX_JOIN_SECONDS."
    )
    return killed_after(int(seconds), last_words) if process_count() > 1 else nullcontext()
