"""What a model's files say of turning a prompt's hidden states into an embedding or scores. It imports no JAX."""
