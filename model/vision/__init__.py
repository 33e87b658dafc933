"""Vision models: one shared encoder, and a short file for each family. Only the encoder and its tower use JAX."""
