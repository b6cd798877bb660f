"""What is measured: plain PyTorch functions and their shapes, one module for each family."""
