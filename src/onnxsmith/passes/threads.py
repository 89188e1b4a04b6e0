"""Share calibration's arithmetic among the cores by tensor, and not inside each product.

BLAS threads spin for each other, which makes them several times slower beside other work.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from threadpoolctl import threadpool_limits

from onnxsmith.host import usable_cores

_MOST_THREADS = 8  # each holds copies of a layer's weights


@contextmanager
def numpy_threads() -> Iterator[ThreadPoolExecutor]:
    count = min(usable_cores(), _MOST_THREADS)
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(count) as threads:
        yield threads
