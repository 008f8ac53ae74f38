"""`despina serve`: OpenAI's API over the engine.

Two processes share the work, so that no client can hold up a step. `server` runs the engine, `frontend` runs HTTP and
all that is text, and `link` joins them. A request goes through `app`, `requests`, `prompts` and `generation`, and its
answer comes back through `choices`, `replies` and `responses`.
"""
