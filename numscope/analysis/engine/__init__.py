"""What every analysis is built on.

`scope` decides which rows of a run count, and `versions` whether the run has changed. `tasks` runs
a cached map-reduce job over the segments that hold those rows. `pooling` and `raw` are the jobs
that several analyses share, and `interface` gives an analysis its public signature.
"""

from numscope.analysis.engine.filters import Filter
from numscope.analysis.engine.interface import Page, Result, public_analysis
from numscope.analysis.engine.scope import Scope

__all__ = ["Filter", "Page", "Result", "Scope", "public_analysis"]
