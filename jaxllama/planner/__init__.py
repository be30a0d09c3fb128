"""How much memory a model needs on a mesh, and which mesh is best, with no weights loaded."""
