"""For a run that already trains in low precision: its format, and what its own scales lost."""
