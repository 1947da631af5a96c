"""What the two commands and the progress bars of Python calls need of a terminal."""
