"""Imports dumps and checkpoints into a store, and exports tensors and tables from it.

`importer` runs an import: `discovery` lists the files, `readers` opens them, `sites` says where
each tensor belongs, and `quantized` applies scales. `exporter` writes `tables` or `tensors`.
"""
