"""Text models: one shared decoder, and a short file for each family."""
