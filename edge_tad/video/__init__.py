"""From files and arrays to the frames that scorers judge."""
