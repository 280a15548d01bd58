"""Query parsing, candidate selection and ranking."""
