"""An OpenAI-compatible server over `LLM.astream`. It needs the extra `serve`."""
