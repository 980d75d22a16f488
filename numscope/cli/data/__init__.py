"""The commands that work on a store's data: `import`, `export`, `sql` and `runs`."""
