"""Follows TransformerEngine's layers, whose GEMMs torch never sees.

`weights` says which GEMMs a module has. `gemms` hands each to a handler as TransformerEngine calls
it. Nothing here imports the library.
"""
