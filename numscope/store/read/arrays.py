# TRANSITIONAL
from numscope.store.arrays import array_error as fault  # noqa: F401
