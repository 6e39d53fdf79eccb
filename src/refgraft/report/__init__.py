"""Results for people to read, made from the results alone."""
