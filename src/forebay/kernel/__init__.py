"""The optional C kernel, which decodes crops of JPEGs and resizes. Its source is in c/."""
