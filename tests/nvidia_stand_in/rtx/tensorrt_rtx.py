"""Under TensorRT-RTX's name."""

from stand_in_runtime import *  # noqa: F403

__version__ = "1.stand-in"
