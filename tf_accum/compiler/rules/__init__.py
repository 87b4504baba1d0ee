"""What each type of op does to shapes, and along which axes it can be cut."""
