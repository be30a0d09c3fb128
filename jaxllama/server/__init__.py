"""An OpenAI-compatible server over `LLM.astream`. It needs the extra `serve`.

A request enters by a route in app.py, and serving.py carries it to its end: protocol.py parses it,
calls.py gives it to the model, and replies.py puts the results in OpenAI's shape.
"""
