"""From a hub name or a folder to weights on the mesh."""
