"""Talking to the other ranks, so that none waits for one that has failed or left.

Every exchange begins with the same collective call, in which each rank names its occasion, such
as "end of a step". So a rank that fails or exits can tell the others at their next exchange.
"""

import itertools
import math
import os
import pickle
import sys
import time
import traceback
from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np

from flux.dtypes import wide_dtype
from flux.system.interrupts import uninterrupted
from flux.tree.leaves import Array

PATIENCE = 30.0
"""Seconds that a failed rank waits to tell the others, before it has MPI end them."""

MOST_BYTES = 2**30
"""In one call of MPI, as Open MPI counts in 32 bits."""

_ALIGNMENT = 16
"""In numbers, so that each part of a flat array begins a cache line."""

_BUSY_WAIT = 0.05
"""Seconds after which a rank that waits for others sleeps between its looks."""

_let_others_run = getattr(os, "sched_yield", lambda: time.sleep(0))

_HEAD = np.dtype([("occasion", "U32"), ("size", np.int64)])
_FAILURE, _EXIT = "failure", "exit"


class World:
    """All the ranks. An error that leaves a ``with`` block on one is raised on the others too."""

    def __init__(self, mpi: Any) -> None:
        self._mpi, self._ranks = mpi, mpi.COMM_WORLD.Dup()  # apart from the script's own messages
        self.rank: int = self._ranks.rank
        self.size: int = self._ranks.size
        self._all_know_of_failure = False

    def __enter__(self) -> "World":
        self._all_know_of_failure = False
        return self

    def __exit__(self, _: Any, error: BaseException | None, *__: Any) -> None:
        if error is not None and not self._all_know_of_failure:
            uninterrupted(self._exchange, _FAILURE, self._for_others(error), error)

    def gather(self, occasion: str, message: Any = None) -> list[Any]:
        """Return the message of each rank, once all have come for the same reason."""
        return uninterrupted(self._gather, occasion, message)

    def from_first(self, occasion: str, message: Any) -> Any:
        return self.gather(occasion, None if self.rank else message)[0]

    def require_same(self, occasion: str, facts: Mapping[str, Any]) -> None:
        refuse_differences(self.gather(occasion, facts))

    def add_up(self, flat: Array) -> None:
        """Replace ``flat`` with its sum over the ranks. Nothing may fail since the last gather."""
        most = MOST_BYTES // flat.itemsize
        for start in range(0, len(flat), most):
            request = self._ranks.Iallreduce(self._mpi.IN_PLACE, flat[start : start + most])
            self._complete(request, busy_wait=math.inf)

    def leave(self) -> None:
        """Wait for all ranks to exit. One that comes to train instead is told that it cannot."""
        error = getattr(sys, "last_value", None)
        while not self._mpi.Is_finalized():
            occasions, _ = uninterrupted(self._exchange, _EXIT, None, error)
            if set(occasions) == {_EXIT}:
                return

    def _gather(self, occasion: str, message: Any) -> list[Any]:
        occasions, messages = self._exchange(occasion, message)
        if occasions.count(occasion) == self.size:
            messages[self.rank] = message  # whole, with what it does not send
            return messages
        self._all_know_of_failure = True
        if _FAILURE in occasions:
            raise messages[occasions.index(_FAILURE)]
        if _EXIT in occasions:
            raise RuntimeError(
                f"Rank {occasions.index(_EXIT)} has exited, so training cannot go on. "
                "Every rank must make each call that has distributed=True."
            )
        other = next(rank for rank, its in enumerate(occasions) if its != occasion)
        raise RuntimeError(
            f"Rank {self.rank} is at the {occasion} but rank {other} at the {occasions[other]}. "
            "Every rank must make the same calls of train, with the same arguments."
        )

    def _exchange(
        self, occasion: str, message: Any, error: BaseException | None = None
    ) -> tuple[list[str], list[Any]]:
        sent = b"" if message is None else pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        head, heads = np.array([(occasion, len(sent))], _HEAD), np.empty(self.size, _HEAD)
        self._complete(self._ranks.Iallgather(head.view("u1"), heads.view("u1")), _BUSY_WAIT, error)
        occasions, sizes = heads["occasion"].tolist(), heads["size"].tolist()
        received = [bytearray() for _ in sizes]
        most = MOST_BYTES // self.size
        for start in range(0, max(sizes), most):
            counts = [min(max(size - start, 0), most) for size in sizes]
            ours = memoryview(sent)[start : start + most]
            pieces = memoryview(bytearray(sum(counts)))
            self._complete(self._ranks.Iallgatherv(ours, [pieces, counts]), busy_wait=math.inf)
            for whole, count in zip(received, counts, strict=True):
                whole += pieces[:count]
                pieces = pieces[count:]
        return occasions, [pickle.loads(whole) if whole else None for whole in received]

    def _complete(self, request: Any, busy_wait: float, error: BaseException | None = None) -> None:
        """Wait, but unlike MPI leave the core to others. With an ``error``, not for ever."""
        start = time.monotonic()
        try:
            while not request.Test():
                waited = time.monotonic() - start
                if error is not None and waited > PATIENCE:
                    self._abort(error)
                elif waited > busy_wait:
                    time.sleep(0.001)
                else:
                    _let_others_run()
        except BaseException as interruption:  # by a signal's handler, in a call past recall
            self._abort(interruption)

    def _abort(self, error: BaseException) -> NoReturn:
        try:
            traceback.print_exception(error)
            print(f"flux: rank {self.rank} ends the job, for the reason above.", file=sys.stderr)
            sys.stderr.flush()
            sys.stdout.flush()
            time.sleep(0.5)  # the launcher drops what it has not passed on yet
            self._mpi.COMM_WORLD.Abort(1)
        finally:
            os._exit(1)

    def _for_others(self, error: BaseException) -> BaseException:
        """Return a copy that can be sent, of the same type if it can, for ``except`` to agree."""
        twin: BaseException = RuntimeError(f"Rank {self.rank} stopped with {error!r}.")
        if not isinstance(error, SystemExit):
            with suppress(Exception):
                twin = pickle.loads(pickle.dumps(error))
        frames = "".join(traceback.format_tb(error.__traceback__)[-3:])
        twin.add_note(f"This happened on rank {self.rank}, in:\n{frames.rstrip()}")
        return twin


class Flat:
    """One ``memory`` for ``World.add_up``, with a part for each of ``arrays``, by the same key."""

    def __init__(self, arrays: Mapping[Any, Array]) -> None:
        self.layout = self.layout_of(arrays)
        dtypes = [wide_dtype(x.dtype) for x in arrays.values()]
        real = np.result_type(np.float32, *(np.finfo(dtype).dtype for dtype in dtypes))
        sizes = [x.size * (2 if x.dtype.kind == "c" else 1) for x in arrays.values()]
        starts = list(itertools.accumulate((n + -n % _ALIGNMENT for n in sizes), initial=0))
        self.memory = np.zeros(starts[-1], real)
        self.parts: dict[Any, Array] = {}
        for (key, x), start, size in zip(arrays.items(), starts, sizes, strict=False):
            dtype = np.result_type(real, np.complex64) if x.dtype.kind == "c" else real
            self.parts[key] = self.memory[start : start + size].view(dtype).reshape(x.shape)

    @staticmethod
    def layout_of(arrays: Mapping[Any, Array]) -> list[Hashable]:
        return [(key, x.shape, x.dtype, x.device) for key, x in arrays.items()]


def refuse_differences(facts: list[Mapping[str, Any]]) -> None:
    """Raise unless each rank's facts, by what they describe, are those of the first."""
    for rank, theirs in enumerate(facts):
        for what in {**facts[0], **theirs} if theirs != facts[0] else ():
            first, other = facts[0].get(what, "absent"), theirs.get(what, "absent")
            if first != other:
                raise ValueError(
                    f"The ranks differ: {what} is {first} on rank 0 but {other} on rank {rank}. "
                    "Give every rank the same model, optimiser and whole data; flux splits each "
                    "batch itself."
                )
