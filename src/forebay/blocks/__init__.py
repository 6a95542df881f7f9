"""Sources: files and sequences as numbered blocks of samples."""
