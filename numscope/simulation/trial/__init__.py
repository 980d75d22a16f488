"""Trains a user's own script under each recipe, and compares the losses with a noise floor.

The `runner` lists the `runs`, and keeps its `ranks` in step. The `launcher` starts a `worker` for
each, in which the `observer` follows training and the `file_guard` keeps the user's files as they
are, with a `journal` of what to clear away, and `commands` are checked before they run.
`dependencies` say whether a finished run still holds, and `comparison` gives the `results`.
"""
