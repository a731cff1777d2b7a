"""How our processes call each other. What they say is in `messages`.

May import from connectors: messages, records.
"""
