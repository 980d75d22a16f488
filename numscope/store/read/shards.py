# TRANSITIONAL
from numscope.store.arrays import stream_fingerprints as fingerprint_runs  # noqa: F401
