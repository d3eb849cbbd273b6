"""Times a plan's best candidates on request, and remembers the winner for later plans."""
