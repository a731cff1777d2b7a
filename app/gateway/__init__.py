"""One OpenAI-compatible URL in front of several applications.

    deployment   the Serve deployment, and all that needs Ray
    server       a request's way: which routes are relayed, and what a client gets if no application can answer
    body         receives a body within the limits, and has `fields` read its model and conversation
    directory    follows each application's route prefix, health and models in the background
    choice       the pure choice among the applications that serve a model
    upstream     HTTP requests to the applications, with the headers that `headers` lets through

May import from app: proxy.
"""
