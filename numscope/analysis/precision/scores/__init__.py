"""What the stored scores predict: each GEMM's damage, and the limits that grade it."""
