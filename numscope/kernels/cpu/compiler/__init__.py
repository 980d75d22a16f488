"""The language that CPU kernels are written in, and their compiling."""
