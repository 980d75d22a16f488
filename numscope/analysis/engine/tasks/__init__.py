"""Cached map-reduce jobs over the segments of a run, on Dask."""
