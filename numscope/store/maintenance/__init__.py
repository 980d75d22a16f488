"""Compacts and verifies a store, and removes data from it."""
