"""This process's place among those that ``mpiexec`` or ``srun`` started, without loading MPI.

It comes from the launcher's environment, because a script picks its device, and may print, before
it calls ``train``.
"""

import os
import re


def process_rank() -> int:
    """Return which of a launcher's processes this is, counted from 0, or 0 if it is alone.

    Every rank runs the whole script, so put ``if flux.process_rank() == 0:`` around what should
    happen once.
    """
    return _told("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "SLURM_PROCID") or 0


def process_count() -> int:
    return _told("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS") or 1


def local_rank() -> int:
    """Return this process's rank among those on its machine."""
    return _told("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID") or 0


def own_share(cores: int) -> int:
    """Return how many of the ``cores`` that it may run on this rank should keep busy."""
    ranks = _told("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_STEP_TASKS_PER_NODE") or 1
    if ranks == 1:
        return cores
    # A rank that is bound to its own cores keeps them all. The launcher has those of every rank.
    has_affinity = hasattr(os, "sched_getaffinity")
    shared = max(cores, len(os.sched_getaffinity(os.getppid()))) if has_affinity else cores
    return max(1, min(cores, shared // ranks))


def _told(*variables: str) -> int | None:
    """Read the first that is set, of MPICH's, Open MPI's and Slurm's, which may be ``4(x2)``."""
    numbers = (re.match(r"[0-9]+", os.environ.get(name, "")) for name in variables)
    return next((int(number[0]) for number in numbers if number), None)
