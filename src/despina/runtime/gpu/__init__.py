"""The CUDA driver, ptxas, and launches on a card."""
