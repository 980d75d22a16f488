"""Where two runs, steps or ranks differ."""
