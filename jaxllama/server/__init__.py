"""A server with OpenAI's and Anthropic's routes, over `LLM`. It needs the extra `serve`.

A request enters by a route in app.py, and exchange.py carries it to its end. Its route's file in
routes/ parses it and shapes the reply, and dispatch.py gives it to the model.
"""
