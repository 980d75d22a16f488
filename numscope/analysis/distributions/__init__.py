"""What the values of tensors look like, and how that changes."""
