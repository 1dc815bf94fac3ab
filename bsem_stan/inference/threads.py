"""The number of threads that NumPy's linear algebra uses."""

from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def one_blas_thread() -> Any:
    """Return a context in which NumPy's linear algebra uses one thread.

    On small matrices more threads only burn time, and their number changes the rounding.
    """
    return _thread_pools().limit(limits=1, user_api="blas")
