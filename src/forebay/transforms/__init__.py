"""The built-in transforms, and which of torchvision's each one equals."""
