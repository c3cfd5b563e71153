"""How many threads this process may keep busy."""

import os

from flux.ranks import own_share


def thread_count() -> int:
    """Return this process's share of the cores, or as many as ``OMP_NUM_THREADS`` says."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    wanted = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(wanted), cores) or cores if wanted.isdecimal() else own_share(cores)
