"""How each format's files are cut into blocks, and how a block becomes rows."""
