"""Imports dumps and checkpoints into a store, and exports tensors and tables from it.

`importer` runs an import: `discovery` lists the files, `readers` opens them, `sites` says where
each tensor belongs, `quantized` applies scales, and `storing` measures and writes. `exporter` runs
an export, through `tables` or `tensors`.
"""
