"""The store's tables as DuckDB views, and a sandbox for SQL from strangers."""
