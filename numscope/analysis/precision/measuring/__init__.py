"""Measures what a recipe does to each tensor, from the best source that the store has.

`sources` chooses among errors measured at capture, fingerprints and raw tensors. `history` replays
delayed scaling, `caveats` names what was approximate or impossible, and `totals` is the job that
adds it all up.
"""
