"""The parts of `horosign.lightning`."""
