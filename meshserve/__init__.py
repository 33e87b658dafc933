"""meshserve: language-model serving in JAX on GPU meshes."""
