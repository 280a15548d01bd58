"""Clients for the LLM and the embedders, and the factory of outbound HTTP clients."""
