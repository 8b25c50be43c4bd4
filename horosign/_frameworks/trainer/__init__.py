"""The parts of `horosign.transformers`."""
