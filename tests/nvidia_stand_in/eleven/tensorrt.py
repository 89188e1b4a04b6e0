"""Under TensorRT 11's name."""

from stand_in_runtime import *  # noqa: F403

__version__ = "11.stand-in"


def init_libnvinfer_plugins(logger, namespace):
    return True
