"""The step that decodes columns of images."""
