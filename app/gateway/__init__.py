"""One OpenAI-compatible URL in front of several applications.

May import from app: proxy.
"""
