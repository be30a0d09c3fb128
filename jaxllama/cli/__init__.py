"""The `jaxllama` command."""
