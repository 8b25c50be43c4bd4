"""The collectives: `requests` starts them, `gradients` differentiates them, the rest is public."""
