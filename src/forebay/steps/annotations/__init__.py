"""Keep masks and boxes on top of their image as it is cropped, resized and flipped."""
