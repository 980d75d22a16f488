"""The dashboard: static files that call the API, and the data of its views."""

import importlib.metadata
from pathlib import Path

STATIC = Path(__file__).parent / "static"
_SCRIPT = "plotly/package_data/plotly.min.js"


def plotly_script() -> Path:
    """Plotly's own copy, so the page needs no network. Finding it does not import Plotly."""
    return Path(str(importlib.metadata.distribution("plotly").locate_file(_SCRIPT)))
