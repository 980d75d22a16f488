"""Reading a store: its runs, their rows, their fingerprints and their raw tensors."""
