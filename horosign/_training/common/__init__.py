"""What all schedules work on: one optimizer on this rank, its peers, and how they compare."""
