"""The OpenAI-compatible proxy: adds memory to a chat request, relays the reply and records the exchange."""
