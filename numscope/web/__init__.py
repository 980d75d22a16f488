"""The dashboard: static files that call the API, and the views that shape answers for them."""

import importlib.metadata
from pathlib import Path

STATIC = Path(__file__).parent / "static"
_SCRIPT = "plotly/package_data/plotly.min.js"


def plotly_script() -> Path:
    """Find Plotly's own script without importing Plotly, so that the page needs no network."""
    return Path(str(importlib.metadata.distribution("plotly").locate_file(_SCRIPT)))
