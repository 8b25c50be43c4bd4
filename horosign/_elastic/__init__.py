"""Training that rolls back to its last commit and goes on after a fault."""
