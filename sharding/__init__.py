"""The device mesh, and how a model's dimensions are laid on it."""
