"""Opens files of tensors without running any code that they name."""
