"""What recipes do to a run's tensors, and the verdicts that follow."""
