"""The store's tables as DuckDB views, queried in this process or in a sandbox."""
