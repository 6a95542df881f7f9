"""Texts and chats become token ids, with any of the tokenizers that users have."""
