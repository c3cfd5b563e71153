"""Data-parallel training on MPI. It is imported when ``distributed=True``, not with flux."""
