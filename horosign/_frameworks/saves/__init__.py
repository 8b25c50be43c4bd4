"""What the checkpoints of all frameworks share: staging, finding, and a file for each rank."""
