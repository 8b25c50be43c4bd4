"""Moving whole models and optimizers: checkpoints, and broadcasts from one rank."""
