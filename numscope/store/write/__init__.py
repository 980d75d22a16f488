"""What a training process loads to write a run. It needs neither zarr nor DuckDB."""
