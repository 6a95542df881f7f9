"""Arrow's IPC files and streams, and the folders of them that Hugging Face saves."""
