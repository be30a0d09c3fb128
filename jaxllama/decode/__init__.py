"""Everything that runs the model: generation, scoring and single steps."""
