"""The PyTorch modules behind the shipped graphs. Needs the `train` extra."""
