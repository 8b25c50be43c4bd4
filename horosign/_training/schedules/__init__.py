"""What every schedule is and has. The schedules themselves are in gradients/ and local/."""
