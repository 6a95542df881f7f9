"""Rows of tokens for a language model: packed from documents, or cut from token files."""
