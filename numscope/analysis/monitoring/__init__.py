"""How a run is doing: its first NaN, its alerts, its curves and its heartbeats."""
