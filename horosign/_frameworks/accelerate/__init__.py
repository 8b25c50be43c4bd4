"""The parts of `horosign.accelerate`, on which `horosign.transformers` builds too."""
