"""The sources that tokenise another source and pack its documents."""
