"""The built-in extractor, which needs no LLM.

Docs/builtin-extractor.md describes its capabilities and limits.
"""

from memoryd.learn.builtin.extractor import BuiltinExtractor

__all__ = ["BuiltinExtractor"]
