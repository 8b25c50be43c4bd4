"""What the classes for Transformers, Accelerate and Lightning share."""
