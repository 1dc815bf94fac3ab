"""Running many fits on any executor, and keeping each on disk as it finishes."""

import contextlib
import hashlib
import itertools
import json
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

from bsem_stan._version import __version__
from bsem_stan.data.writing import replacing
from bsem_stan.errors import DataError, EngineError, ModelError, listed
from bsem_stan.inference.codec import encode
from bsem_stan.inference.fit import Fit
from bsem_stan.inference.model import Model
from bsem_stan.inference.plan import Settings
from bsem_stan.inference.problem import Problem
from bsem_stan.inference.threads import one_blas_thread
from bsem_stan.stan import engines, progress
from bsem_stan.workflow.simulation import require_count

_IN_FLIGHT = 2000  # more than a cluster has workers, yet few enough to hold in memory
_SAMPLING_OPTIONS = ("chains", "draws", "warmup", "cores", "engine")


@dataclass(frozen=True)
class Sampling:
    """How each of many fits is sampled, in a form that can travel to a worker."""

    settings: Settings
    engine: str

    @classmethod
    def of(cls, seed: int, options: Mapping[str, Any]) -> Self:
        """Return the checked options of `Model.fit`."""
        if unknown := options.keys() - set(_SAMPLING_OPTIONS):
            raise ModelError(
                f"Unknown option {listed(sorted(unknown))}. "
                f"The options of each fit are {listed(_SAMPLING_OPTIONS)}."
            )
        given = {name: value for name, value in options.items() if value is not None}
        engine = engines.choose(given.pop("engine", None)).name
        return cls(Settings(seed=seed, **given), engine)

    def fit(self, model: Model[Any], problem: Problem, **changes: Any) -> Fit[Any]:
        """Return the fit of a bound model, with `changes` to the settings."""
        settings = replace(self.settings, **changes)
        return model.sample(problem, settings, engines.choose(self.engine))

    def fingerprint(self, problem: Problem, *more: Any) -> str:
        """Return a name that changes with anything that could change a result."""
        program, settings = problem.program, replace(self.settings, cores=None)
        parts = [__version__, self.engine, settings, program.code, problem.data, *more]
        return hashlib.sha256(json.dumps(encode(parts), default=str).encode()).hexdigest()[:20]


class Shelf:
    """A folder with a JSON file for each finished fit."""

    def __init__(self, folder: str | PathLike[str]) -> None:
        self.folder = Path(folder)
        self._make()

    def get(self, name: str) -> Any:
        """Return what was kept under `name`; None if nothing was, or its file is damaged."""
        try:
            return json.loads((self.folder / f"{name}.json").read_bytes())
        except (FileNotFoundError, ValueError):
            return None

    def put(self, name: str, record: Any) -> None:
        """Keep `record`, whole or not at all."""
        self._make()
        with replacing(self.folder / f"{name}.json") as file:
            file.write(json.dumps(record).encode())

    def _make(self) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise DataError(
                f"Cannot keep finished fits in {str(self.folder)!r}: {error.strerror}. "
                "Choose another place with folder=."
            ) from error


def run_all(
    work: Callable[..., Any],
    jobs: Mapping[Any, tuple[Any, ...]],
    finish: Callable[[Any, Any], None],
    *,
    executor: Executor | None,
    workers: int | None,
    show_progress: bool | None,
) -> None:
    """Call `work(*job, cores=...)` for each job, and here `finish(key, result)` as each ends."""
    if executor is not None and not isinstance(executor, Executor):
        raise ModelError(
            f"executor= must be a concurrent.futures.Executor, not {type(executor).__name__}. "
            "For a Dask cluster, pass client.get_executor()."
        )
    if workers is not None:
        require_count("workers", workers, 4096)
    with contextlib.ExitStack() as stack:
        stack.enter_context(one_blas_thread())
        shown = progress.wanted(show_progress) and len(jobs) > 0
        bar = stack.enter_context(progress.bar("Fitting", len(jobs))) if shown else None
        if executor is None and workers != 1 and len(jobs) > 1:
            executor = stack.enter_context(_local_processes(workers, len(jobs)))
        results = (
            ((key, work(*job)) for key, job in jobs.items())
            if executor is None
            else _as_finished(executor, work, jobs)
        )
        for key, result in stack.enter_context(contextlib.closing(results)):
            finish(key, result)
            if bar is not None:
                bar.update()


def _as_finished(
    executor: Executor, work: Callable[..., Any], jobs: Mapping[Any, tuple[Any, ...]]
) -> Any:
    waiting = iter(jobs.items())
    running: dict[Future[Any], Any] = {}
    try:
        while True:
            for key, job in itertools.islice(waiting, _IN_FLIGHT - len(running)):
                running[executor.submit(_on_worker, work, *job)] = key
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                yield running.pop(future), future.result()
    except BrokenExecutor as error:
        raise EngineError(
            "A worker process died, most likely for lack of memory. Run the call again with "
            "fewer workers=."
        ) from error
    finally:
        # Our own pool is killed whole, and loky then fails on futures that were cancelled.
        if not type(executor).__module__.startswith("loky"):
            for future in running:
                future.cancel()


def _on_worker(work: Callable[..., Any], *job: Any) -> Any:
    with one_blas_thread():
        return work(*job, cores=1)


@contextlib.contextmanager
def _local_processes(workers: int | None, jobs: int) -> Iterator[Executor | None]:
    """Yield a pool whose workers never import the user's script and never outlive it."""
    import loky

    count = min(workers or loky.cpu_count(), jobs)
    if count == 1:
        yield None
        return
    pool = loky.ProcessPoolExecutor(count, initializer=_follow, initargs=(os.getpid(),))
    try:
        yield pool
    finally:
        pool.shutdown(kill_workers=True)


def _follow(parent: int) -> None:
    """Leave Ctrl-C to the parent, and end this worker if the parent is killed."""
    import psutil

    def watch() -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(parent)
            while process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
