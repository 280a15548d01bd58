"""Recording the chat windows that the proxy sees."""
