"""Other libraries, as contenders. One that is not installed is `None`, and is left out."""
