"""Compacting and verifying a store, and removing data from it."""
